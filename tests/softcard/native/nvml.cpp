// NVML knows the cards and the driver's version. It has no counters: pynvml reports those functions as not found.
#include <cstdio>

#include "card.h"

namespace {
constexpr int INVALID_ARGUMENT = 2;
constexpr int NOT_SUPPORTED = 3;
}  // namespace

SUCCEEDS(nvmlInit)
SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlInitWithFlags)
SUCCEEDS(nvmlShutdown)

extern "C" {

int nvmlSystemGetCudaDriverVersion(int* version) {
  *version = driver_version();
  return 0;
}

int nvmlSystemGetCudaDriverVersion_v2(int* version) { return nvmlSystemGetCudaDriverVersion(version); }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = installed_cards();
  return 0;
}

// A handle is the card's number plus one.
int nvmlDeviceGetHandleByIndex_v2(unsigned card, uintptr_t* handle) {
  if (int(card) >= installed_cards()) return INVALID_ARGUMENT;
  *handle = card + 1;
  return 0;
}

int nvmlDeviceGetUUID(uintptr_t handle, char* text, unsigned size) {
  uuid_text(handle - 1, text, size);
  return 0;
}

// torch needs the rest to exist before it can report that memory has run out.

int nvmlDeviceGetHandleByPciBusId_v2(const char* bus_id, uintptr_t* handle) {
  unsigned bus;
  if (sscanf(bus_id, "%*x:%x", &bus) != 1) return INVALID_ARGUMENT;
  return nvmlDeviceGetHandleByIndex_v2(bus - 1, handle);
}

int nvmlDeviceGetComputeRunningProcesses(uintptr_t, unsigned* count, void*) {
  *count = 0;
  return 0;
}

int nvmlDeviceGetNvLinkRemoteDeviceType() { return NOT_SUPPORTED; }

int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return NOT_SUPPORTED; }

int nvmlDeviceGetGpuFabricInfoV() { return NOT_SUPPORTED; }

}  // extern "C"
