// What the stand-ins for CUDA's runtime and driver, NCCL, NVML and cuBLAS share.
//
// The library is preloaded, so its functions take the place of NVIDIA's. Device memory is host memory, and all work is
// done by the time that its launch returns. Functions named soft_* are for the Python half of the card.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "races.h"

// Defines an entry point that has nothing to do. The assembler name avoids a clash with its declaration in a header.
#define SUCCEEDS(name)                            \
  extern "C" int succeeds_##name() __asm__(#name); \
  extern "C" int succeeds_##name() { return 0; }

// devices.cpp

constexpr int MAX_DEVICES = 16;
extern thread_local int current_device;

// Holds the one lock on all of the card's state. It is never held during a call into Python.
struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock();
};

long setting(const char* name, long otherwise);
int installed_cards();
int visible_cards();
int driver_version();
int device_attribute(int attribute);
void uuid_text(int card, char* text, size_t size);
void make_context(int device);
bool has_context(int device);

// Says why on stderr, and makes `error` the thread's last error.
cudaError_t fail(cudaError_t error, const char* why);
cudaError_t fail_quietly(cudaError_t error);

// streams.cpp

struct Capture;

struct Stream {
  int priority = 0;
  int slot = -1;  // in a clock
  Clock clock;
  Capture* capture = nullptr;
  Clock captured_clock;  // of the work in `capture`
};

// A capture, and then the graph that it has made. Python keeps the graph's work, under `id`.
struct Capture {
  unsigned long long id;
  Stream* origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  std::vector<Stream*> streams;
  std::set<void*> communicators;
  std::vector<void*> freed_memory;  // from cudaMallocAsync in the capture, which the graph keeps while it lives
  bool open = true;
  bool invalidated = false;
  int nodes = 0;
  int holders = 1;  // the graph and its instances
};

Stream* stream_of(void* handle);
Capture* any_open_capture();
bool a_live_graph_holds(void* communicator);
cudaError_t invalidate(Capture* capture, cudaError_t error, const char* why);
// For the calls that CUDA forbids beside a capture, unless the thread has relaxed its capture mode.
cudaError_t refuse_beside_capture(const char* why);
void host_waits_for_everything();

// memory.cpp

size_t memory_capacity();
void unmap(void* pointer);
