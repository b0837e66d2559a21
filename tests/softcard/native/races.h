// What the search for races needs from streams, from memory and from kernels.
#pragma once

#include <algorithm>
#include <cstdint>

// A vector clock: for each stream, how many pieces of its work are known to have finished.
struct Clock {
  static constexpr int SLOTS = 192;  // torch has 32 streams of each priority
  uint32_t ticks[SLOTS] = {};

  void merge(const Clock& other) {
    for (int slot = 0; slot < SLOTS; slot++) ticks[slot] = std::max(ticks[slot], other.ticks[slot]);
  }
};

// Where a piece of work stands: its stream's slot, and all that comes before it.
struct Position {
  int slot;
  Clock clock;
};

// The bytes from `begin` up to `end`.
struct Range {
  int64_t begin;
  int64_t end;
};

// regions.py has the same numbers. An ARGUMENT is memory that a kernel may touch.
enum Access { READ, WRITE, ATOMIC, ARGUMENT };

// The allocation that holds an address, or an empty range.
Range allocation_at(int64_t address);

// A kernel reports its touches one program after another.
void begin_kernel();
void log_touch(Access access, Range range);
void end_program();
