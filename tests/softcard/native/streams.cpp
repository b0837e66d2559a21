// Streams, events, captures and graphs. They follow CUDA's rules, and keep the clocks by which races are found.
//
// Each piece of work ticks its stream's clock. An event holds a copy of that clock, and a wait merges it into the
// waiter's. Work in a capture has clocks of its own, which order it within the graph.
#include "card.h"

namespace {

// Events measure a made-up time, slow enough that whoever times work repeats it little.
constexpr double MS_PER_WORK = 2;
constexpr double MS_PER_EVENT = 0.001;

struct Event {
  bool recorded = false;
  Clock clock;
  Capture* capture = nullptr;
  double ms = 0;
};

using Replay = int (*)(unsigned long long graph, void* stream);

auto& captures = *new std::vector<Capture*>;  // all that there have been
auto& open_captures = *new std::set<Capture*>;
auto& dead_graphs = *new std::vector<unsigned long long>;  // whose work Python has yet to drop
Stream default_streams[MAX_DEVICES];
Clock launched;  // all work so far
Clock awaited;   // the work that the host has waited for
int slots_used = 0;
uint64_t host_waits = 0;
double device_ms = 0;
Replay replay;
thread_local bool thread_launches_work = false;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

bool is_default(void* stream) { return uintptr_t(stream) <= uintptr_t(cudaStreamPerThread); }

int slot_of(Stream* stream) {
  if (stream->slot < 0) stream->slot = slots_used++ % Clock::SLOTS;
  return stream->slot;
}

void join_capture(Stream* stream, Capture* capture) {
  stream->capture = capture;
  stream->captured_clock = Clock();
  capture->streams.push_back(stream);
}

void drop_holder(Capture* graph) {
  if (--graph->holders > 0) return;
  dead_graphs.push_back(graph->id);
  for (void* pointer : graph->freed_memory) unmap(pointer);
  graph->freed_memory.clear();
}

}  // namespace

Stream* stream_of(void* handle) { return is_default(handle) ? &default_streams[current_device] : (Stream*)handle; }

Capture* any_open_capture() { return open_captures.empty() ? nullptr : *open_captures.begin(); }

bool a_live_graph_holds(void* communicator) {
  for (Capture* graph : captures) {
    if (graph->holders > 0 && graph->communicators.count(communicator)) return true;
  }
  return false;
}

cudaError_t invalidate(Capture* capture, cudaError_t error, const char* why) {
  capture->invalidated = true;
  return fail(error, why);
}

cudaError_t refuse_beside_capture(const char* why) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (Capture* capture : open_captures) {
    bool own = capture->thread == std::this_thread::get_id() && capture->mode != cudaStreamCaptureModeRelaxed;
    bool global = capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
    if (own || global) return invalidate(capture, cudaErrorStreamCaptureUnsupported, why);
  }
  return cudaSuccess;
}

void host_waits_for_everything() { awaited.merge(launched); }

SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaUserObjectCreate)
SUCCEEDS(cudaUserObjectRelease)
SUCCEEDS(cudaGraphRetainUserObject)

extern "C" {

// For work.py.

void soft_on_replay(Replay function) { replay = function; }

uint64_t soft_waits() { return host_waits; }

int soft_position_bytes() { return sizeof(Position); }

bool soft_is_capturing(void* stream) { return stream_of(stream)->capture; }

// Returns 0 when there are no more.
unsigned long long soft_take_dead_graph() {
  Lock lock;
  if (dead_graphs.empty()) return 0;
  unsigned long long id = dead_graphs.back();
  dead_graphs.pop_back();
  return id;
}

// Puts one piece of work on a stream. Returns its capture's id, 0 for none, or -1 for one that has been invalidated.
long long soft_enqueue(void* handle, Position* position) {
  Lock lock;
  Stream* stream = stream_of(handle);
  thread_launches_work = true;
  position->slot = slot_of(stream);
  if (Capture* capture = stream->capture) {
    if (capture->invalidated) return -1;
    capture->nodes++;
    stream->captured_clock.ticks[position->slot]++;
    position->clock = stream->captured_clock;
    return capture->id;
  }
  stream->clock.ticks[position->slot]++;
  stream->clock.merge(awaited);
  launched.merge(stream->clock);
  device_ms += MS_PER_WORK;
  position->clock = stream->clock;
  return 0;
}

// Streams.

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  *stream = (cudaStream_t) new Stream{priority};
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = stream_of(stream)->priority;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  Lock lock;
  Stream* stream = stream_of(handle);
  if (stream->capture) {
    return invalidate(stream->capture, cudaErrorStreamCaptureUnsupported, "a wait for a stream that is capturing");
  }
  if (cudaError_t error = refuse_beside_capture("a wait for a stream beside a capture")) return error;
  awaited.merge(stream->clock);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Lock lock;
  host_waits++;
  return cudaStreamQuery(stream);
}

cudaError_t cudaDeviceSynchronize() {
  Lock lock;
  if (Capture* capture = any_open_capture()) {
    return invalidate(capture, cudaErrorStreamCaptureUnsupported, "a wait for the device in a capture");
  }
  host_waits++;
  host_waits_for_everything();
  return cudaSuccess;
}

// Events.

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = (cudaEvent_t) new Event;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete (Event*)event;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event_handle, cudaStream_t stream_handle, unsigned flags) {
  Lock lock;
  Event* event = (Event*)event_handle;
  Stream* stream = stream_of(stream_handle);
  device_ms += MS_PER_EVENT;
  event->recorded = true;
  event->capture = flags & cudaEventRecordExternal ? nullptr : stream->capture;
  event->clock = event->capture ? stream->captured_clock : stream->clock;
  event->ms = device_ms;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cudaEventRecordWithFlags(event, stream, 0);
}

// A watchdog's query orders nothing, so only those of threads that launch work count as a wait.
cudaError_t cudaEventQuery(cudaEvent_t handle) {
  Lock lock;
  Event* event = (Event*)handle;
  if (event->capture) {
    return invalidate(event->capture, cudaErrorCapturedEvent, "the host asked for an event of a capture");
  }
  if (thread_launches_work) awaited.merge(event->clock);
  return refuse_beside_capture("an event queried beside a capture");
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Lock lock;
  if (cudaError_t error = cudaEventQuery(event)) return error;
  host_waits++;
  awaited.merge(((Event*)event)->clock);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  *ms = ((Event*)end)->ms - ((Event*)start)->ms;
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream_handle, cudaEvent_t event_handle, unsigned flags) {
  Lock lock;
  Stream* stream = stream_of(stream_handle);
  Event* event = (Event*)event_handle;
  if (!event->recorded) return cudaSuccess;
  if (stream->capture && flags & cudaEventWaitExternal) return cudaSuccess;
  if (!event->capture) {
    if (stream->capture) {
      return invalidate(stream->capture, cudaErrorStreamCaptureIsolation, "a capture waits for work outside it");
    }
    stream->clock.merge(event->clock);
    return cudaSuccess;
  }
  if (!event->capture->open) return fail(cudaErrorInvalidValue, "a wait for an event of a capture that has ended");
  if (stream->capture && stream->capture != event->capture) {
    return invalidate(stream->capture, cudaErrorStreamCaptureMerge, "two captures meet");
  }
  if (is_default(stream_handle)) {
    return invalidate(event->capture, cudaErrorStreamCaptureImplicit, "the default stream waits for a capture");
  }
  if (!stream->capture) join_capture(stream, event->capture);
  stream->captured_clock.merge(event->clock);
  return cudaSuccess;
}

// Captures.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  Lock lock;
  Stream* stream = stream_of(handle);
  if (is_default(handle) || stream->capture) {
    return fail(cudaErrorIllegalState, "a capture on the default stream, or on one that is capturing");
  }
  Capture* capture = new Capture{captures.size() + 1, stream, mode, std::this_thread::get_id()};
  captures.push_back(capture);
  open_captures.insert(capture);
  join_capture(stream, capture);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  Lock lock;
  Stream* origin = stream_of(handle);
  Capture* capture = origin->capture;
  *graph = nullptr;
  if (!capture || capture->origin != origin) {
    return fail(cudaErrorStreamCaptureUnmatched, "a capture ended on a stream that did not begin it");
  }
  bool joined = true;
  for (Stream* stream : capture->streams) {
    int slot = slot_of(stream);
    if (stream->captured_clock.ticks[slot] > origin->captured_clock.ticks[slot]) joined = false;
    stream->capture = nullptr;
  }
  capture->open = false;
  open_captures.erase(capture);
  if (joined && !capture->invalidated) {
    *graph = (cudaGraph_t)capture;
    return cudaSuccess;
  }
  drop_holder(capture);
  if (capture->invalidated) return fail_quietly(cudaErrorStreamCaptureInvalidated);
  return fail(cudaErrorStreamCaptureUnjoined, "a capture ended with a stream not joined");
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  Capture* capture = stream_of(stream)->capture;
  if (!capture) {
    *status = cudaStreamCaptureStatusNone;
  } else {
    *status = capture->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  }
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  Capture* capture = stream_of(stream)->capture;
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = (cudaGraph_t)capture;
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

// Graphs.

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = ((Capture*)graph)->nodes;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* instance, cudaGraph_t graph, unsigned long long) {
  Lock lock;
  ((Capture*)graph)->holders++;
  *instance = (cudaGraphExec_t)graph;
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  Lock lock;
  drop_holder((Capture*)graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t instance) {
  Lock lock;
  drop_holder((Capture*)instance);
  return refuse_beside_capture("a graph destroyed beside a capture");
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t stream) {
  Capture* graph = (Capture*)instance;
  {
    Lock lock;
    if (Capture* capture = stream_of(stream)->capture) {
      return invalidate(capture, cudaErrorStreamCaptureUnsupported, "a graph replayed in a capture");
    }
    device_ms += MS_PER_WORK * graph->nodes;
  }
  return replay(graph->id, stream) ? fail_quietly(cudaErrorLaunchFailure) : cudaSuccess;
}

}  // extern "C"
