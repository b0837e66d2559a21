// Runs a kernel's programs one after another: jumps, copies within the arena, and checks.
#include "machine.h"

#include <cstring>
#include <vector>

namespace {

// An instruction is its opcode, the number of its operands, and those. assembler.py has the same jumps and header.
constexpr int64_t JUMP = -1;         // target
constexpr int64_t JUMP_UNLESS = -2;  // target, condition

// The start of the arena. The kernel's arguments follow it.
struct Header {
  int64_t program_id[3];
  int64_t grid[3];
};

auto& arena = *new std::vector<char>;
Range last_allocation;
bool logs_touches;

template <class T>
void copy_axes(T*& out, const T* source, const int64_t* axes, int rank) {
  int64_t size = axes[0];
  int64_t step = axes[1];
  if (rank > 1) {
    for (int64_t i = 0; i < size; i++) copy_axes(out, source + i * step, axes + 2, rank - 1);
    return;
  }
  if (step == 0) {
    std::fill_n(out, size, *source);
  } else if (step == 1) {
    std::copy_n(source, size, out);
  } else {
    for (int64_t i = 0; i < size; i++) out[i] = source[i * step];
  }
  out += size;
}

// out, source, rank, and then each axis's size and its step in the source
template <class T>
void strided_copy(Operands operands) {
  T* out = operands.array<T>(0);
  copy_axes(out, operands.array<T>(1), operands.words + 3, operands[2]);
}

// size, out, bits
template <class T>
void fill(Operands operands) {
  std::fill_n(operands.array<T>(1), operands[0], T(operands[2]));
}

// size, out, first
void count_up(Operands operands) {
  for (int64_t i = 0; i < operands[0]; i++) operands.array<int32_t>(1)[i] = operands[2] + i;
}

// size, conditions
void check_assumption(Operands operands) {
  const int32_t* conditions = operands.array<int32_t>(1);
  if (std::count(conditions, conditions + operands[0], 0)) throw Fault{"a tl.assume or an assertion that is false"};
}

// value, divisor
template <class T>
void check_multiple(Operands operands) {
  if (*operands.array<T>(0) % operands[1]) throw Fault{"a tl.multiple_of that is false"};
}

Loops all_loops() {
  Loops loops = {
      {"strided_copy.4", strided_copy<int32_t>},
      {"strided_copy.8", strided_copy<int64_t>},
      {"fill.4", fill<int32_t>},
      {"fill.8", fill<int64_t>},
      {"count_up", count_up},
      {"check_assumption", check_assumption},
      {"check_multiple.i32", check_multiple<int32_t>},
      {"check_multiple.i64", check_multiple<int64_t>},
  };
  add_elementwise_loops(loops);
  add_memory_loops(loops);
  add_product_loops(loops);
  return loops;
}

// A loop's opcode is its place in the order of the names.
struct InstructionSet {
  std::vector<Loop> loops;
  std::string names;

  InstructionSet() {
    for (auto& [name, loop] : all_loops()) {
      loops.push_back(loop);
      names += name + " ";
    }
  }
};

const InstructionSet& instruction_set() {
  static auto& made = *new InstructionSet;
  return made;
}

void execute(const int64_t* code, int64_t length, char* arena) {
  const Loop* loops = instruction_set().loops.data();
  for (int64_t next = 0; next < length;) {
    int64_t opcode = code[next];
    Operands operands{code + next + 2, arena};
    next += 2 + code[next + 1];
    if (opcode >= 0) {
      loops[opcode](operands);
    } else if (opcode == JUMP || (opcode == JUMP_UNLESS && !*operands.array<int32_t>(1))) {
      next = operands[0];
    }
  }
}

}  // namespace

void touch(Access access, int64_t address, int64_t bytes) {
  if (address < last_allocation.begin || address + bytes > last_allocation.end) {
    last_allocation = allocation_at(address);
    if (!last_allocation.end || address + bytes > last_allocation.end) throw Fault{"an illegal memory access"};
  }
  if (logs_touches) log_touch(access, {address, address + bytes});
}

extern "C" {

const char* soft_loop_names() { return instruction_set().names.c_str(); }

// `setup` runs once, and `body` for each program. `inputs` are the grid and then the arguments, 8 bytes each.
// Returns what went wrong, or null.
const char* soft_run_kernel(const int64_t* setup, size_t setup_bytes, const int64_t* body, size_t body_bytes,
                            const char* inputs, size_t input_bytes, size_t arena_bytes, bool log) {
  constexpr uintptr_t CACHE_LINE = 64;
  if (arena.size() < arena_bytes + CACHE_LINE) arena.resize(arena_bytes + CACHE_LINE);
  char* start = arena.data() + CACHE_LINE - uintptr_t(arena.data()) % CACHE_LINE;
  Header* header = (Header*)start;
  memcpy(start + sizeof header->program_id, inputs, input_bytes);
  last_allocation = {0, 0};
  logs_touches = log;
  begin_kernel();
  try {
    execute(setup, setup_bytes / 8, start);
    // Last to first, so that a kernel which counts on their order goes wrong.
    const int64_t* grid = header->grid;
    for (int64_t program = grid[0] * grid[1] * grid[2] - 1; program >= 0; program--) {
      header->program_id[0] = program % grid[0];
      header->program_id[1] = program / grid[0] % grid[1];
      header->program_id[2] = program / grid[0] / grid[1];
      execute(body, body_bytes / 8, start);
      end_program();
    }
  } catch (Fault fault) {
    return fault.why;
  }
  return nullptr;
}

}  // extern "C"
