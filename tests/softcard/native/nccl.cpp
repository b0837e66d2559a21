// NCCL's entry points. Calls are kept until their outermost group ends, and then nccl.py moves the data.
#include <unistd.h>

#include <cstdio>
#include <random>

#include "card.h"

namespace {

// nccl.py has the same two structures.
struct Communicator {
  uint64_t id;
  int size;
  int rank;
  int splits = 0;
};

struct Call {
  const char* kind;
  Communicator* communicator;
  const void* source;
  void* target;
  size_t count;
  int type;
  void* stream;
  int reduction = -1;
  int peer = -1;  // or the root
};

struct UniqueId {
  uint64_t words[16];
};

using Launch = int (*)(const Call* calls, int count);
using GatherChoices = int (*)(const Communicator* parent, int colour, int key, int* all_colours_and_keys);
using CountCommunicator = int (*)();

Launch launch;
GatherChoices gather_choices;
CountCommunicator count_communicator;
thread_local int group_depth = 0;
thread_local std::vector<Call> group;

int launch_group() {
  std::vector<Call> calls;
  calls.swap(group);
  for (const Call& call : calls) {
    Lock lock;
    if (Capture* capture = stream_of(call.stream)->capture) capture->communicators.insert(call.communicator);
  }
  return calls.empty() ? 0 : launch(calls.data(), calls.size());
}

int add(const Call& call) {
  group.push_back(call);
  return group_depth ? 0 : launch_group();
}

int shut_down(Communicator* communicator) {
  Lock lock;
  if (a_live_graph_holds(communicator)) {
    fprintf(stderr, "softcard: NCCL would hang here for ever: a live graph holds the communicator that is shut down\n");
    _exit(86);
  }
  return 0;
}

}  // namespace

SUCCEEDS(ncclCommFinalize)
SUCCEEDS(ncclCommRegister)
SUCCEEDS(ncclCommDeregister)

extern "C" {

void soft_on_nccl(Launch on_launch, GatherChoices on_split, CountCommunicator on_communicator) {
  launch = on_launch;
  gather_choices = on_split;
  count_communicator = on_communicator;
}

// Communicators.

int ncclGetUniqueId(UniqueId* id) {
  std::random_device random;
  *id = {};
  id->words[0] = uint64_t(random()) << 32 | random();
  return 0;
}

int ncclCommInitRank(void** made, int size, UniqueId id, int rank) {
  *made = new Communicator{id.words[0], size, rank};
  return count_communicator();
}

int ncclCommInitRankConfig(void** made, int size, UniqueId id, int rank, void*) {
  return ncclCommInitRank(made, size, id, rank);
}

int ncclCommInitRankScalable(void** made, int size, int rank, int, UniqueId* ids, void*) {
  return ncclCommInitRank(made, size, ids[0], rank);
}

int ncclCommSplit(void* handle, int colour, int key, void** made, void*) {
  Communicator* parent = (Communicator*)handle;
  std::vector<int> choices(2 * parent->size);
  if (int error = gather_choices(parent, colour, key, choices.data())) return error;
  parent->splits++;
  *made = nullptr;
  if (colour < 0) return 0;
  int size = 0;
  int rank = 0;
  for (int peer = 0; peer < parent->size; peer++) {
    if (choices[2 * peer] != colour) continue;
    size++;
    if (std::pair(choices[2 * peer + 1], peer) < std::pair(key, parent->rank)) rank++;
  }
  constexpr uint64_t PRIME = 1000003;
  *made = new Communicator{(parent->id * PRIME + parent->splits) * PRIME + colour, size, rank};
  return count_communicator();
}

int ncclCommCount(void* communicator, int* size) {
  *size = ((Communicator*)communicator)->size;
  return 0;
}

int ncclCommUserRank(void* communicator, int* rank) {
  *rank = ((Communicator*)communicator)->rank;
  return 0;
}

int ncclCommGetAsyncError(void*, int* error) {
  *error = 0;
  return 0;
}

const char* ncclGetLastError(void*) { return "see softcard's line above"; }

int ncclCommDestroy(void* communicator) { return shut_down((Communicator*)communicator); }

int ncclCommAbort(void* communicator) { return shut_down((Communicator*)communicator); }

// Groups and collectives.

int ncclGroupStart() {
  group_depth++;
  return 0;
}

int ncclGroupEnd() {
  constexpr int INVALID_USAGE = 5;
  if (group_depth == 0) return INVALID_USAGE;
  group_depth--;
  return group_depth ? 0 : launch_group();
}

int ncclAllReduce(const void* source, void* target, size_t count, int type, int op, void* comm, void* stream) {
  return add({"all_reduce", (Communicator*)comm, source, target, count, type, stream, op});
}

int ncclReduceScatter(const void* source, void* target, size_t count, int type, int op, void* comm, void* stream) {
  return add({"reduce_scatter", (Communicator*)comm, source, target, count, type, stream, op});
}

int ncclReduce(const void* source, void* target, size_t count, int type, int op, int root, void* comm, void* stream) {
  return add({"reduce", (Communicator*)comm, source, target, count, type, stream, op, root});
}

int ncclAllGather(const void* source, void* target, size_t count, int type, void* comm, void* stream) {
  return add({"all_gather", (Communicator*)comm, source, target, count, type, stream});
}

int ncclAlltoAll(const void* source, void* target, size_t count, int type, void* comm, void* stream) {
  return add({"all_to_all", (Communicator*)comm, source, target, count, type, stream});
}

int ncclBroadcast(const void* source, void* target, size_t count, int type, int root, void* comm, void* stream) {
  return add({"broadcast", (Communicator*)comm, source, target, count, type, stream, -1, root});
}

int ncclBcast(void* buffer, size_t count, int type, int root, void* comm, void* stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

int ncclSend(const void* source, size_t count, int type, int peer, void* comm, void* stream) {
  return add({"send", (Communicator*)comm, source, nullptr, count, type, stream, -1, peer});
}

int ncclRecv(void* target, size_t count, int type, int peer, void* comm, void* stream) {
  return add({"recv", (Communicator*)comm, nullptr, target, count, type, stream, -1, peer});
}

}  // extern "C"
