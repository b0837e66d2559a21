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

constexpr int SQUARE = 8;

// Transposes a square in registers: three rounds of interleaving its rows with those of its other half.
void transpose_square(int32_t* out, int64_t out_step, const int32_t* source, int64_t source_step) {
  typedef int32_t Row __attribute__((vector_size(4 * SQUARE), aligned(4)));
  Row rows[SQUARE];
#pragma GCC unroll 8
  for (int i = 0; i < SQUARE; i++) rows[i] = *(const Row*)(source + i * source_step);
#pragma GCC unroll 3
  for (int round = 0; round < 3; round++) {
    Row mixed[SQUARE];
#pragma GCC unroll 4
    for (int i = 0; i < SQUARE / 2; i++) {
      mixed[2 * i] = __builtin_shufflevector(rows[i], rows[i + SQUARE / 2], 0, 8, 1, 9, 2, 10, 3, 11);
      mixed[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + SQUARE / 2], 4, 12, 5, 13, 6, 14, 7, 15);
    }
#pragma GCC unroll 8
    for (int i = 0; i < SQUARE; i++) rows[i] = mixed[i];
  }
#pragma GCC unroll 8
  for (int i = 0; i < SQUARE; i++) *(Row*)(out + i * out_step) = rows[i];
}

// Square by square: a tile's steps are powers of two, so a whole column would fall into one set of the cache.
void transpose(int32_t* out, const int32_t* source, int64_t rows, int64_t columns, int64_t column_step) {
  for (int64_t row = 0; row < rows; row += SQUARE) {
    for (int64_t column = 0; column < columns; column += SQUARE) {
      transpose_square(out + row * columns + column, columns, source + column * column_step + row, column_step);
    }
  }
}

template <class T>
void copy_axes(T*& out, const T* source, const int64_t* axes, int rank) {
  int64_t size = axes[0];
  int64_t step = axes[1];
  if constexpr (sizeof(T) == 4) {
    if (rank == 2 && step == 1 && axes[3] > 1 && size % SQUARE == 0 && axes[2] % SQUARE == 0) {
      transpose(out, source, size, axes[2], axes[3]);
      out += size * axes[2];
      return;
    }
  }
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
