// CUDA's driver API, as far as torch and Triton use it. A launch is only checked here: triton_launcher.py runs it.
#include <cstdio>

#include "card.h"

namespace {

constexpr int FIRST_DRIVER_THAT_LOADS_IN_A_CAPTURE = 12030;
int any_handle;  // stands for every context, module and function

CUresult refuse(const char* why) {
  fprintf(stderr, "softcard: %s\n", why);
  return CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSynchronize)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuOccupancyMaxActiveClusters)
SUCCEEDS(cuTensorMapEncodeIm2col)

extern "C" {

CUresult cuDriverGetVersion(int* version) {
  *version = driver_version();
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = "see softcard's line above";
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return (CUresult)cudaStreamIsCapturing(stream, (cudaStreamCaptureStatus*)status);
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = visible_cards();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = device_attribute(attribute);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = (CUcontext)&any_handle;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = current_device;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = has_context(device);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  Lock lock;
  Capture* capture = any_open_capture();
  if (capture && driver_version() < FIRST_DRIVER_THAT_LOADS_IN_A_CAPTURE) {
    capture->invalidated = true;
    refuse("a kernel loaded in a capture, which drivers before CUDA 12.3 do not allow");
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  *module = (CUmodule)&any_handle;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  *function = (CUfunction)&any_handle;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) {
  if (!allocation_at(pointer).end) return CUDA_ERROR_INVALID_VALUE;
  *(CUdeviceptr*)value = pointer;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction, void**, void**) {
  if (launch->gridDimY > 65535 || launch->gridDimZ > 65535 || launch->blockDimX > 1024) {
    return refuse("a grid or a block past CUDA's limits");
  }
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t rank, void* base, const cuuint64_t* shape,
                                const cuuint64_t* strides, const cuuint32_t* block, const cuuint32_t*,
                                CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  if (uintptr_t(base) % 16) return refuse("a TMA descriptor whose base is not on 16 bytes");
  for (unsigned axis = 0; axis < rank; axis++) {
    if (shape[axis] == 0 || shape[axis] > 1ull << 32) return refuse("a TMA descriptor's size is not from 1 to 2^32");
    if (block[axis] == 0 || block[axis] > 256) return refuse("a TMA descriptor's block is not from 1 to 256");
  }
  for (unsigned axis = 0; axis + 1 < rank; axis++) {
    if (strides[axis] % 16 || strides[axis] >= 1ull << 40) {
      return refuse("a TMA descriptor's stride is not a multiple of 16 bytes below 2^40");
    }
  }
  return CUDA_SUCCESS;
}

}  // extern "C"
