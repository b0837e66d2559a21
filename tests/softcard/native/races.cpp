// Finds two touches of one byte, one of them a write, that nothing orders: between streams, or between the programs of
// one kernel.
//
// A kernel's touches are logged as it runs, and wait in `pending` until its work is added to a history. Other work
// names what it touches beforehand, as regions (see regions.py). work.py runs one piece of work at a time.
#include "races.h"

#include <array>
#include <deque>
#include <map>
#include <string>
#include <vector>

namespace {

using Ranges = std::vector<Range>;

// Sorts the ranges, and joins those that meet.
void merge(Ranges& ranges) {
  auto earlier = [](Range a, Range b) { return a.begin < b.begin; };
  // They come as ordered stretches, which a merge sort takes much faster than a quicksort.
  if (!std::is_sorted(ranges.begin(), ranges.end(), earlier)) std::stable_sort(ranges.begin(), ranges.end(), earlier);
  size_t kept = 0;
  for (Range range : ranges) {
    if (kept && range.begin <= ranges[kept - 1].end) {
      ranges[kept - 1].end = std::max(ranges[kept - 1].end, range.end);
    } else {
      ranges[kept++] = range;
    }
  }
  ranges.resize(kept);
}

void append(Ranges& ranges, const Ranges& more) { ranges.insert(ranges.end(), more.begin(), more.end()); }

Ranges::const_iterator first_ending_after(const Ranges& merged, int64_t address) {
  return std::partition_point(merged.begin(), merged.end(), [&](Range range) { return range.end <= address; });
}

bool overlap(const Ranges& few, const Ranges& many) {
  if (few.size() > many.size()) return overlap(many, few);
  for (Range range : few) {
    auto other = first_ending_after(many, range.begin);
    if (other == many.end()) return false;
    if (other->begin < range.end) return true;
  }
  return false;
}

bool covers(const Ranges& outer, const Ranges& inner) {
  for (Range range : inner) {
    auto around = first_ending_after(outer, range.begin);
    if (around == outer.end() || range.begin < around->begin || range.end > around->end) return false;
  }
  return true;
}

struct Footprint {
  Ranges reads;
  Ranges writes;

  void merge_ranges() {
    merge(reads);
    merge(writes);
  }

  bool conflicts_with(const Footprint& other) const {
    return overlap(writes, other.writes) || overlap(writes, other.reads) || overlap(reads, other.writes);
  }
};

// The layout of one region in regions.py. Its axes follow it.
struct Region {
  struct Axis {
    int64_t size;
    int64_t step;
  };
  int64_t access;
  int64_t address;
  int64_t extent;
  int64_t run;
  int64_t rank;

  const Axis* axes() const { return (const Axis*)(this + 1); }

  void list_runs(Ranges& ranges, int64_t begin, int axis) const {
    if (axis == rank) return ranges.push_back({begin, begin + run});
    for (int64_t i = 0; i < axes()[axis].size; i++) list_runs(ranges, begin + i * axes()[axis].step, axis + 1);
  }
};

std::vector<const Region*> unpack(const char* packed, size_t bytes) {
  std::vector<const Region*> regions;
  for (const char* next = packed; next < packed + bytes;) {
    regions.push_back((const Region*)next);
    next = (const char*)(regions.back()->axes() + regions.back()->rank);
  }
  return regions;
}

// The latest work of each stream: of the whole process, or of one replay.
struct History {
  static constexpr size_t DEPTH = 400;
  struct Entry {
    uint32_t tick;
    std::string label;
    Footprint footprint;
  };
  std::map<int, std::deque<Entry>> streams;
  bool keeps_total;
  Footprint total;

  const Entry* find_race(const Position& position, const Footprint& footprint) const {
    for (auto& [slot, entries] : streams) {
      for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
        if (entry->tick <= position.clock.ticks[slot]) break;
        if (footprint.conflicts_with(entry->footprint)) return &*entry;
      }
    }
    return nullptr;
  }
};

struct Touch {
  Range range;
  Access access;
  int64_t program;
};

// How far the ranges so far reach, for programs other than any one.
class Reach {
 public:
  int64_t without(int64_t program) const { return program == leader ? second : farthest; }

  void extend(int64_t end, int64_t program) {
    if (program == leader) {
      farthest = std::max(farthest, end);
    } else if (end > farthest) {
      second = farthest;
      farthest = end;
      leader = program;
    } else {
      second = std::max(second, end);
    }
  }

 private:
  int64_t farthest = 0;
  int64_t leader = -1;
  int64_t second = 0;  // the farthest of programs other than the leader
};

auto& pending = *new Footprint;
auto& kernel_touches = *new std::vector<Touch>;
auto& program_touches = *new std::array<Ranges, ATOMIC + 1>;
auto& racing_label = *new std::string;
int64_t programs_ended = 0;

}  // namespace

void begin_kernel() {
  kernel_touches.clear();
  for (Ranges& ranges : program_touches) ranges.clear();
}

void log_touch(Access access, Range range) {
  Ranges& ranges = program_touches[access];
  if (!ranges.empty() && ranges.back().begin <= range.begin && range.begin <= ranges.back().end) {
    ranges.back().end = std::max(ranges.back().end, range.end);
  } else {
    ranges.push_back(range);
  }
}

void end_program() {
  for (Access access : {READ, WRITE, ATOMIC}) {
    Ranges& ranges = program_touches[access];
    merge(ranges);
    for (Range range : ranges) kernel_touches.push_back({range, access, programs_ended});
    append(access == READ ? pending.reads : pending.writes, ranges);
    ranges.clear();
  }
  programs_ended++;
}

extern "C" {

// Programs run in no order, so none may touch what another writes, unless both do so atomically.
bool soft_programs_race() {
  std::stable_sort(kernel_touches.begin(), kernel_touches.end(),
                   [](const Touch& a, const Touch& b) { return a.range.begin < b.range.begin; });
  Reach reaches[ATOMIC + 1];
  for (const Touch& touch : kernel_touches) {
    for (Access earlier : {READ, WRITE, ATOMIC}) {
      bool conflicts = earlier != touch.access || earlier == WRITE;
      if (conflicts && touch.range.begin < reaches[earlier].without(touch.program)) return true;
    }
    reaches[touch.access].extend(touch.range.end, touch.program);
  }
  return false;
}

bool soft_kernel_stayed_within(const char* regions, size_t bytes) {
  Ranges allowed;
  for (const Region* region : unpack(regions, bytes)) region->list_runs(allowed, region->address, 0);
  merge(allowed);
  return covers(allowed, pending.reads) && covers(allowed, pending.writes);
}

bool soft_all_allocated(const char* regions, size_t bytes) {
  for (const Region* region : unpack(regions, bytes)) {
    if (region->address + region->extent > allocation_at(region->address).end) return false;
  }
  return true;
}

void soft_forget_touches() { pending = {}; }

void* soft_history_begin(bool of_a_replay) { return new History{{}, of_a_replay}; }

// Adds work that has just run. Returns the label of earlier work that it races with, if there is any.
const char* soft_history_add(void* handle, const Position* position, const char* label, const char* regions,
                             size_t bytes) {
  History* history = (History*)handle;
  Footprint footprint;
  std::swap(footprint, pending);
  for (const Region* region : unpack(regions, bytes)) {
    if (region->access == READ) region->list_runs(footprint.reads, region->address, 0);
    if (region->access == WRITE) region->list_runs(footprint.writes, region->address, 0);
  }
  footprint.merge_ranges();
  const History::Entry* racing = history->find_race(*position, footprint);
  if (racing) racing_label = racing->label;
  if (history->keeps_total) {
    append(history->total.reads, footprint.reads);
    append(history->total.writes, footprint.writes);
  }
  auto& entries = history->streams[position->slot];
  entries.push_back({position->clock.ticks[position->slot], label, footprint});
  if (entries.size() > History::DEPTH) entries.pop_front();
  return racing ? racing_label.c_str() : nullptr;
}

// All that a replay has touched becomes pending, since to other streams a graph is one piece of work.
void soft_history_end(void* handle) {
  History* history = (History*)handle;
  std::swap(pending, history->total);
  delete history;
}

}  // extern "C"
