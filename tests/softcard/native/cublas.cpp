// cuBLAS's handles, and the workspace that torch gives them. The products themselves are torch's CPU kernels.
#include "card.h"

namespace {
thread_local void* workspace;  // of the handle that this thread set up last
}

SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasDestroy_v2)

extern "C" {

void* soft_cublas_workspace() { return workspace; }

int cublasCreate_v2(void** handle) {
  *handle = new int;
  return 0;
}

int cublasLtCreate(void** handle) { return cublasCreate_v2(handle); }

// As in cuBLAS, a new stream takes the handle's workspace away.
int cublasSetStream_v2(void*, void*) {
  workspace = nullptr;
  return 0;
}

int cublasSetWorkspace_v2(void*, void* pointer, size_t size) {
  workspace = size ? pointer : nullptr;
  return 0;
}

}  // extern "C"
