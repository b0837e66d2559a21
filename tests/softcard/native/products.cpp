// tl.dot: out[m, n] += a[m, k] b[k, n]. Tests' tiles are mostly padding, so zeros of `a` are skipped where it is safe.
#include <vector>

#include "formats.h"
#include "machine.h"

namespace {

// Operands from the first: out, a, b, m, n, k.
struct Product {
  float* out;
  const float* a;
  const float* b;
  int64_t m;
  int64_t n;
  int64_t k;
  bool b_is_finite = true;

  explicit Product(Operands operands)
      : out(operands.array<float>(0)),
        a(operands.array<float>(1)),
        b(operands.array<float>(2)),
        m(operands[3]),
        n(operands[4]),
        k(operands[5]) {
    int not_finite = 0;
    for (int64_t i = 0; i < k * n; i++) not_finite |= b[i] - b[i] != 0;
    b_is_finite = !not_finite;
  }

  // Lists the inner indices from `begin` up to `end` that can change the row's result.
  void list_terms(int64_t row, int64_t begin, int64_t end, std::vector<int64_t>& terms) const {
    terms.clear();
    for (int64_t inner = begin; inner < end; inner++) {
      if (a[row * k + inner] != 0 || !b_is_finite) terms.push_back(inner);
    }
  }
};

// Eight floats at any address.
typedef float Vector __attribute__((vector_size(32), aligned(4)));
constexpr int VECTOR_FLOATS = sizeof(Vector) / sizeof(float);

// Sums a block of the result at a time, so that its totals stay in registers and its rows share each load of `b`.
constexpr int BLOCK_ROWS = 4;
constexpr int BLOCK_VECTORS = 2;
constexpr int BLOCK_COLUMNS = BLOCK_VECTORS * VECTOR_FLOATS;

void multiply_in_blocks(const Product& product) {
  int64_t n = product.n;
  int64_t k = product.k;
  std::vector<int64_t> terms(k);
  for (int64_t row = 0; row < product.m; row += BLOCK_ROWS) {
    const float* a = product.a + row * k;
    int64_t count = 0;
    for (int64_t inner = 0; inner < k; inner++) {
      bool matters = !product.b_is_finite;
#pragma GCC unroll 4
      for (int i = 0; i < BLOCK_ROWS; i++) matters |= a[i * k + inner] != 0;
      terms[count] = inner;
      count += matters;
    }
    for (int64_t column = 0; column < n && count; column += BLOCK_COLUMNS) {
      float* out = product.out + row * n + column;
      Vector totals[BLOCK_ROWS][BLOCK_VECTORS];
#pragma GCC unroll 4
      for (int i = 0; i < BLOCK_ROWS; i++) {
#pragma GCC unroll 2
        for (int j = 0; j < BLOCK_VECTORS; j++) totals[i][j] = ((Vector*)(out + i * n))[j];
      }
      for (int64_t term = 0; term < count; term++) {
        int64_t inner = terms[term];
        const Vector* b = (const Vector*)(product.b + inner * n + column);
#pragma GCC unroll 4
        for (int i = 0; i < BLOCK_ROWS; i++) {
#pragma GCC unroll 2
          for (int j = 0; j < BLOCK_VECTORS; j++) totals[i][j] += a[i * k + inner] * b[j];
        }
      }
#pragma GCC unroll 4
      for (int i = 0; i < BLOCK_ROWS; i++) {
#pragma GCC unroll 2
        for (int j = 0; j < BLOCK_VECTORS; j++) ((Vector*)(out + i * n))[j] = totals[i][j];
      }
    }
  }
}

void dot(Operands operands) {
  Product product(operands);
  if (product.m % BLOCK_ROWS == 0 && product.n % BLOCK_COLUMNS == 0) return multiply_in_blocks(product);
  for (int64_t cell = 0; cell < product.m * product.n; cell++) {
    const float* a = product.a + cell / product.n * product.k;
    const float* b = product.b + cell % product.n;
    for (int64_t inner = 0; inner < product.k; inner++) product.out[cell] += a[inner] * b[inner * product.n];
  }
}

// The value of the 13th bit below the leading one of `x`.
float last_kept_bit(float x) {
  float leading_bit = bit_cast<float>(bit_cast<uint32_t>(x) & 0x7f800000);
  return std::max(leading_bit * 0x1p-13f, 0x1p-100f);
}

// Hopper sums fp8 products 32 at a time, each cut off 13 bits below the largest, and adds that short total into fp32
// only after so many terms: the seventh operand. This is a published model (MMA-Sim), not a measurement.
void hopper_fp8_dot(Operands operands) {
  constexpr int64_t TERMS_AT_ONCE = 32;
  Product product(operands);
  int64_t terms_per_total = operands[6];
  int64_t n = product.n;
  std::vector<int64_t> terms;
  std::vector<float> scratch(4 * n);
  float* __restrict totals = &scratch[0];
  float* __restrict largest = &scratch[n];
  float* __restrict scales = &scratch[2 * n];  // from a value to a number of kept bits
  float* __restrict sums = &scratch[3 * n];
  for (int64_t row = 0; row < product.m; row++) {
    const float* a = product.a + row * product.k;
    float* out = product.out + row * n;
    if (terms_per_total > product.k) std::swap_ranges(out, out + n, totals);  // The accumulator itself is short.
    for (int64_t begin = 0; begin < product.k; begin += TERMS_AT_ONCE) {
      int64_t end = std::min(begin + TERMS_AT_ONCE, product.k);
      product.list_terms(row, begin, end, terms);
      for (int64_t j = 0; j < n; j++) largest[j] = std::fabs(totals[j]);
      for (int64_t inner : terms) {
        const float* b = product.b + inner * n;
        for (int64_t j = 0; j < n; j++) largest[j] = std::max(largest[j], std::fabs(a[inner] * b[j]));
      }
      for (int64_t j = 0; j < n; j++) {
        scales[j] = 1 / last_kept_bit(largest[j]);
        sums[j] = std::trunc(totals[j] * scales[j]);
      }
      for (int64_t inner : terms) {
        const float* b = product.b + inner * n;
        for (int64_t j = 0; j < n; j++) sums[j] += std::trunc(a[inner] * b[j] * scales[j]);
      }
      for (int64_t j = 0; j < n; j++) {
        float total = sums[j] / scales[j];
        totals[j] = std::trunc(total / last_kept_bit(total)) * last_kept_bit(total);
      }
      if (end % terms_per_total == 0 || end == product.k) {
        for (int64_t j = 0; j < n; j++) out[j] += totals[j];
        std::fill_n(totals, n, 0);
      }
    }
  }
}

}  // namespace

void add_product_loops(Loops& loops) {
  loops["dot"] = dot;
  loops["hopper_fp8_dot"] = hopper_fp8_dot;
}
