// Which cards there are and what they are like; errors; and the runtime's calls that have nothing to do here.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "card.h"

thread_local int current_device = 0;

namespace {

// Never destroyed, like all of the card's state: torch still calls in while the process exits.
std::recursive_mutex& mutex = *new std::recursive_mutex;
std::vector<int>& cards_at_first_context = *new std::vector<int>;
bool contexts[MAX_DEVICES];
thread_local cudaError_t last_error = cudaSuccess;

// Returns -1 unless the entry of CUDA_VISIBLE_DEVICES is a card's number or its UUID.
int card_named(const std::string& entry) {
  for (int card = 0; card < installed_cards(); card++) {
    char uuid[64];
    uuid_text(card, uuid, sizeof uuid);
    if (entry == std::to_string(card) || entry == uuid) return card;
  }
  return -1;
}

// The physical card of each device. As in CUDA, the list ends at the first bad entry, and is fixed once in use.
std::vector<int> cards() {
  Lock lock;
  if (!cards_at_first_context.empty()) return cards_at_first_context;
  std::vector<int> found;
  const char* entries = getenv("CUDA_VISIBLE_DEVICES");
  if (!entries) {
    for (int card = 0; card < installed_cards(); card++) found.push_back(card);
    return found;
  }
  while (*entries) {
    entries += strspn(entries, " ");
    size_t length = strcspn(entries, ",");
    int card = card_named(std::string(entries, length));
    if (card < 0) break;
    if (std::count(found.begin(), found.end(), card)) return {};
    found.push_back(card);
    entries += length;
    if (*entries == ',') entries++;
  }
  return found;
}

int shared_memory_per_block(int architecture) {
  if (architecture == 80) return 163 << 10;
  if (architecture < 90 || architecture >= 120) return 99 << 10;
  return 227 << 10;
}

cudaError_t launch_unknown_kernel() {
  if (!setting("SOFTCARD_VALUES", 1)) return cudaSuccess;
  return fail(cudaErrorNotSupported, "a compiled kernel that has no stand-in");
}

CUresult not_supported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

Lock::Lock() : std::lock_guard<std::recursive_mutex>(mutex) {}

long setting(const char* name, long otherwise) {
  const char* value = getenv(name);
  return value && *value ? atol(value) : otherwise;
}

int installed_cards() { return std::min<int>(setting("SOFTCARD_CARDS", 1), MAX_DEVICES); }

int visible_cards() { return cards().size(); }

int driver_version() { return setting("SOFTCARD_DRIVER", 13000); }

void uuid_text(int card, char* text, size_t size) {
  snprintf(text, size, "GPU-00000000-0000-0000-0000-%012x", card + 1);
}

void make_context(int device) {
  Lock lock;
  if (contexts[device]) return;
  cards_at_first_context = cards();
  contexts[device] = true;
}

bool has_context(int device) { return contexts[device]; }

int device_attribute(int attribute) {
  int architecture = setting("SOFTCARD_SM", 90);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return architecture / 10;
    case cudaDevAttrComputeCapabilityMinor: return architecture % 10;
    case cudaDevAttrMultiProcessorCount: return setting("SOFTCARD_SMS", 132);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return shared_memory_per_block(architecture);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared_memory_per_block(architecture) + 1024;
    case cudaDevAttrMaxRegistersPerBlock: return 65536;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrMemoryPoolsSupported: return 1;
    default: return 0;
  }
}

cudaError_t fail_quietly(cudaError_t error) {
  last_error = error;
  return error;
}

cudaError_t fail(cudaError_t error, const char* why) {
  fprintf(stderr, "softcard: %s\n", why);
  return fail_quietly(error);
}

SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaRegisterFunction)
SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(__cudaGetKernel)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaProfilerStart)
SUCCEEDS(cudaProfilerStop)
SUCCEEDS(cudaDeviceEnablePeerAccess)

#define LAUNCHES_UNKNOWN_KERNEL(name)              \
  extern "C" int launches_##name() __asm__(#name); \
  extern "C" int launches_##name() { return launch_unknown_kernel(); }

LAUNCHES_UNKNOWN_KERNEL(__cudaLaunchKernel)
LAUNCHES_UNKNOWN_KERNEL(cudaLaunchKernel)
LAUNCHES_UNKNOWN_KERNEL(cudaLaunchKernelExC)

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

// Not SOFTCARD_DRIVER: this build of torch needs a driver as new as itself.
cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = visible_cards();
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= visible_cards()) return fail_quietly(cudaErrorInvalidDevice);
  current_device = device;
  make_context(device);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = device_attribute(attribute);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  if (device < 0 || device >= visible_cards()) return fail_quietly(cudaErrorInvalidDevice);
  snprintf(text, size, "0000:%02x:00.0", cards()[device] + 1);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (device < 0 || device >= visible_cards()) return fail_quietly(cudaErrorInvalidDevice);
  memset(properties, 0, sizeof *properties);
  strcpy(properties->name, "Simulated card");
  properties->uuid.bytes[15] = cards()[device] + 1;
  properties->pciBusID = cards()[device] + 1;
  properties->totalGlobalMem = memory_capacity();
  properties->l2CacheSize = 50 << 20;
  properties->warpSize = 32;
  properties->major = device_attribute(cudaDevAttrComputeCapabilityMajor);
  properties->minor = device_attribute(cudaDevAttrComputeCapabilityMinor);
  properties->multiProcessorCount = device_attribute(cudaDevAttrMultiProcessorCount);
  properties->sharedMemPerBlock = 48 << 10;
  properties->sharedMemPerBlockOptin = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  properties->sharedMemPerMultiprocessor = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  properties->regsPerBlock = 65536;
  properties->regsPerMultiprocessor = 65536;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->maxGridSize[0] = INT32_MAX;
  properties->maxGridSize[1] = 65535;
  properties->maxGridSize[2] = 65535;
  properties->maxThreadsDim[0] = 1024;
  properties->maxThreadsDim[1] = 1024;
  properties->maxThreadsDim[2] = 64;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = (void*)not_supported;
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

}  // extern "C"
