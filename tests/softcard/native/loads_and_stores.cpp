// The machine's loops on global memory, through pointers and through TMA descriptors. They work on one run of
// neighbouring cells at a time.
#include <type_traits>

#include "formats.h"
#include "machine.h"

namespace {

// translate.py has the same numbers.
enum Update { EXCHANGE, ADD, MAX, MIN, UNSIGNED_MAX, UNSIGNED_MIN, AND, OR, XOR };

constexpr int TMA_UNIT_BYTES = 16;

// triton_launcher.py lays it out. Strides count cells.
struct Descriptor {
  int64_t base;
  int64_t sizes[5];
  int64_t strides[5];
};

template <class T>
T updated(Update update, T old, T value) {
  if (update == ADD) return old + value;
  if (update == MAX) return std::max(old, value);
  if (update == MIN) return std::min(old, value);
  if constexpr (std::is_integral_v<T>) {
    using Unsigned = std::make_unsigned_t<T>;
    if (update == UNSIGNED_MAX) return std::max<Unsigned>(old, value);
    if (update == UNSIGNED_MIN) return std::min<Unsigned>(old, value);
    if (update == AND) return old & value;
    if (update == OR) return old | value;
    if (update == XOR) return old ^ value;
  }
  return value;
}

// `count` cells from `address` on, which belong to the elements of a tile from `first` on.
struct Run {
  int64_t first;
  int64_t address;
  int64_t count;
};

// Whether the next STRETCH elements all go on from the one before them. It has no branch, so it is vectorised.
constexpr int STRETCH = 16;
bool run_goes_on(const int64_t* pointers, const int32_t* mask, int64_t cell_bytes) {
  int64_t breaks = 0;
  for (int i = 0; i < STRETCH; i++) breaks |= pointers[i] - pointers[i - 1] - cell_bytes;
  int32_t wanted = 1;
  if (mask) {
    for (int i = 0; i < STRETCH; i++) wanted &= mask[i];
  }
  return !breaks && wanted;
}

// Whether the mask is false for the next STRETCH elements.
bool all_masked(const int32_t* mask) {
  int32_t wanted = 0;
  for (int i = 0; i < STRETCH; i++) wanted |= mask[i];
  return !wanted;
}

// Operands from the first: size, pointers, mask.
template <class Visit>
void for_each_run(Operands operands, int64_t cell_bytes, Visit visit) {
  int64_t size = operands[0];
  const int64_t* pointers = operands.array<int64_t>(1);
  const int32_t* mask = operands.array<int32_t>(2);
  for (int64_t first = 0; first < size;) {
    int64_t end = first + 1;
    if (!mask || mask[first]) {
      if (end < size && pointers[end] == pointers[first] + cell_bytes) {
        while (end + STRETCH <= size && run_goes_on(pointers + end, mask ? mask + end : nullptr, cell_bytes)) {
          end += STRETCH;
        }
      }
      while (end < size && (!mask || mask[end]) && pointers[end] == pointers[end - 1] + cell_bytes) end++;
      visit(Run{first, pointers[first], end - first});
    } else if (first + STRETCH <= size && all_masked(mask + first)) {
      end = first + STRETCH;
    }
    first = end;
  }
}

// Visits the rows of a descriptor's block, as far as they lie in its tensor. A write goes on to the end of the last
// 16-byte unit that it has begun, as on real hardware (triton#11583).
// Operands from the first: size, descriptor, two others, rank, and then each axis's block size and corner.
template <class Visit>
void for_each_row(Operands operands, int64_t cell_bytes, bool writes, Visit visit) {
  const Descriptor& descriptor = *operands.array<Descriptor>(1);
  auto block_size = [&](int axis) { return operands[5 + 2 * axis]; };
  auto corner = [&](int axis) { return int64_t(*operands.array<int32_t>(6 + 2 * axis)); };
  int last = operands[4] - 1;
  int64_t unit = TMA_UNIT_BYTES / cell_bytes;
  if (corner(last) % unit) throw Fault{"a TMA block that does not begin on 16 bytes"};
  int64_t width = descriptor.sizes[last];
  if (writes) width = (width + unit - 1) / unit * unit;
  int64_t begin = std::max<int64_t>(corner(last), 0);
  int64_t end = std::min(corner(last) + block_size(last), width);
  if (begin >= end) return;
  for (int64_t row = 0; row < operands[0] / block_size(last); row++) {
    int64_t offset = begin;
    int64_t rest = row;
    bool inside = true;
    for (int axis = last - 1; axis >= 0; axis--) {
      int64_t index = corner(axis) + rest % block_size(axis);
      if (index < 0 || index >= descriptor.sizes[axis]) inside = false;
      offset += index * descriptor.strides[axis];
      rest /= block_size(axis);
    }
    int64_t first = row * block_size(last) + begin - corner(last);
    if (inside) visit(Run{first, descriptor.base + offset * cell_bytes, end - begin});
  }
}

template <class Format>
struct Cells {
  using Stored = typename Format::Stored;
  using Held = typename Format::Held;
  static constexpr int64_t BYTES = sizeof(Stored);

  static Stored* touched(Access access, Run run) {
    touch(access, run.address, run.count * BYTES);
    return (Stored*)run.address;
  }

  static void read(Run run, Held* __restrict out) {
    const Stored* cells = touched(READ, run);
    for (int64_t i = 0; i < run.count; i++) out[run.first + i] = Format::decode(cells[i]);
  }

  static void write(Run run, const Held* __restrict values) {
    Stored* cells = touched(WRITE, run);
    for (int64_t i = 0; i < run.count; i++) cells[i] = Format::encode(values[run.first + i]);
  }

  static void modify(Run run, Update update, const Held* values, Held* old_values) {
    Stored* cells = touched(ATOMIC, run);
    for (int64_t i = 0; i < run.count; i++) {
      Held old = Format::decode(cells[i]);
      if (old_values) old_values[run.first + i] = old;
      cells[i] = Format::encode(updated(update, old, values[run.first + i]));
    }
  }

  // size, pointers, mask, out, the values where the mask is false
  static void load(Operands operands) {
    Held* out = operands.array<Held>(3);
    if (const Held* other = operands.array<Held>(4)) std::copy_n(other, operands[0], out);
    for_each_run(operands, BYTES, [&](Run run) { read(run, out); });
  }

  // size, pointers, mask, values
  static void store(Operands operands) {
    for_each_run(operands, BYTES, [&](Run run) { write(run, operands.array<Held>(3)); });
  }

  // size, pointers, mask, values, out, update
  static void atomic(Operands operands) {
    for_each_run(operands, BYTES, [&](Run run) {
      modify(run, Update(operands[5]), operands.array<Held>(3), operands.array<Held>(4));
    });
  }

  // size, descriptor, out, nothing, the block
  static void descriptor_load(Operands operands) {
    Held* out = operands.array<Held>(2);
    std::fill_n(out, operands[0], 0);
    for_each_row(operands, BYTES, false, [&](Run run) { read(run, out); });
  }

  // size, descriptor, values, nothing, the block
  static void descriptor_store(Operands operands) {
    for_each_row(operands, BYTES, true, [&](Run run) { write(run, operands.array<Held>(2)); });
  }

  // size, descriptor, values, update, the block
  static void descriptor_reduce(Operands operands) {
    for_each_row(operands, BYTES, true, [&](Run run) {
      modify(run, Update(operands[3]), operands.array<Held>(2), nullptr);
    });
  }
};

}  // namespace

void add_memory_loops(Loops& loops) {
  for_each_format([&](auto format, std::string name) {
    using Of = Cells<decltype(format)>;
    loops["load." + name] = Of::load;
    loops["store." + name] = Of::store;
    loops["atomic." + name] = Of::atomic;
    loops["descriptor_load." + name] = Of::descriptor_load;
    loops["descriptor_store." + name] = Of::descriptor_store;
    loops["descriptor_reduce." + name] = Of::descriptor_reduce;
  });
}
