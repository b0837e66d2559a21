// The machine's arithmetic. A loop is named after the IR's operation and the type that holds its operands.
#include <type_traits>

#include "formats.h"
#include "machine.h"

namespace {

// Operands: size, out, and up to three arrays, whose elements the expression calls a, b and c. `out` may be one of
// them. Those that the expression does not name repeat the first.
#define LOOP(name, Out, A, B, C, expression)                             \
  loops[name + suffix] = [](Operands operands) {                         \
    int64_t size = operands[0];                                          \
    Out* out = operands.array<Out>(1);                                   \
    const A* as = operands.array<A>(2);                                  \
    const B* bs = operands.array<B>(3);                                  \
    const C* cs = operands.array<C>(4);                                  \
    _Pragma("GCC ivdep") for (int64_t i = 0; i < size; i++) {            \
      [[maybe_unused]] const A a = as[i];                                \
      [[maybe_unused]] const B b = bs[i];                                \
      [[maybe_unused]] const C c = cs[i];                                \
      out[i] = (expression);                                             \
    }                                                                    \
  }
#define SAME(name, expression) LOOP(name, T, T, T, T, expression)
#define UNSIGNED(name, expression) LOOP(name, U, U, U, U, expression)
#define TEST(name, Type, expression) LOOP(name, int32_t, Type, Type, Type, expression)

// Integers wrap round, as on a GPU: the library is built with -fwrapv.
template <class T>
void add_integer_loops(Loops& loops, const std::string& suffix) {
  using U = std::make_unsigned_t<T>;
  constexpr int BITS = 8 * sizeof(T);
  SAME("addi", a + b);
  SAME("subi", a - b);
  SAME("muli", a * b);
  SAME("andi", a & b);
  SAME("ori", a | b);
  SAME("xori", a ^ b);
  SAME("absi", a < 0 ? -a : a);
  SAME("maxsi", std::max(a, b));
  SAME("minsi", std::min(a, b));
  SAME("divsi", b == 0 ? -1 : b == -1 ? -a : a / b);
  SAME("remsi", b == 0 ? -1 : b == -1 ? 0 : a % b);
  SAME("shrsi", a >> std::min<U>(b, BITS - 1));
  UNSIGNED("shli", b < BITS ? a << b : 0);
  UNSIGNED("shrui", b < BITS ? a >> b : 0);
  UNSIGNED("maxui", std::max(a, b));
  UNSIGNED("minui", std::min(a, b));
  UNSIGNED("divui", b ? a / b : -1);
  UNSIGNED("remui", b ? a % b : -1);
  UNSIGNED("mulhiui", (unsigned __int128)a * b >> BITS);
  TEST("eq", T, a == b);
  TEST("ne", T, a != b);
  TEST("slt", T, a < b);
  TEST("sle", T, a <= b);
  TEST("sgt", T, a > b);
  TEST("sge", T, a >= b);
  TEST("ult", U, a < b);
  TEST("ule", U, a <= b);
  TEST("ugt", U, a > b);
  TEST("uge", U, a >= b);
  LOOP("select", T, int32_t, T, T, a ? b : c);
  LOOP("advance_by_1", int64_t, int64_t, T, T, a + b);
  LOOP("advance_by_2", int64_t, int64_t, T, T, a + int64_t(b) * 2);
  LOOP("advance_by_4", int64_t, int64_t, T, T, a + int64_t(b) * 4);
  LOOP("advance_by_8", int64_t, int64_t, T, T, a + int64_t(b) * 8);
}

template <class T>
void add_float_loops(Loops& loops, const std::string& suffix) {
  SAME("addf", a + b);
  SAME("subf", a - b);
  SAME("mulf", a * b);
  SAME("divf", a / b);
  SAME("negf", -a);
  SAME("absf", std::fabs(a));
  SAME("remf", std::fmod(a, b));
  SAME("fma", std::fma(a, b, c));
  SAME("maxnumf", b != b || a > b ? a : b);
  SAME("minnumf", b != b || a < b ? a : b);
  SAME("maximumf", a != a || a > b ? a : b);
  SAME("minimumf", a != a || a < b ? a : b);
  SAME("sqrt", std::sqrt(a));
  SAME("rsqrt", 1 / std::sqrt(a));
  SAME("exp", std::exp(a));
  SAME("exp2", std::exp2(a));
  SAME("expm1", std::expm1(a));
  SAME("log", std::log(a));
  SAME("log2", std::log2(a));
  SAME("log1p", std::log1p(a));
  SAME("pow", std::pow(a, b));
  SAME("erf", std::erf(a));
  SAME("tanh", std::tanh(a));
  SAME("sin", std::sin(a));
  SAME("cos", std::cos(a));
  SAME("floor", std::floor(a));
  SAME("ceil", std::ceil(a));
  SAME("rint", std::nearbyint(a));
  // An ordered comparison (o) is false for NaN, and an unordered one (u) is true.
  TEST("oeq", T, a == b);
  TEST("one", T, a < b || a > b);
  TEST("olt", T, a < b);
  TEST("ole", T, a <= b);
  TEST("ogt", T, a > b);
  TEST("oge", T, a >= b);
  TEST("ord", T, a == a && b == b);
  TEST("ueq", T, !(a < b || a > b));
  TEST("une", T, a != b);
  TEST("ult", T, !(a >= b));
  TEST("ule", T, !(a > b));
  TEST("ugt", T, !(a <= b));
  TEST("uge", T, !(a < b));
  TEST("uno", T, a != a || b != b);
  LOOP("select", T, int32_t, T, T, a ? b : c);
}

template <class T>
void add_conversions(Loops& loops, const std::string& suffix) {
  LOOP("to_i32", int32_t, T, T, T, a);
  LOOP("to_i64", int64_t, T, T, T, a);
  LOOP("to_f32", float, T, T, T, a);
  LOOP("to_f64", double, T, T, T, a);
}

// `round` brings a result back into a narrow type, and `unsigned` takes a narrow integer without its sign.
template <class Narrow>
void add_narrow_integer_loops(Loops& loops, const std::string& suffix) {
  using T = int32_t;
  SAME("round", Narrow(a));
  SAME("unsigned", std::make_unsigned_t<Narrow>(a));
}

void add_boolean_loops(Loops& loops, const std::string& suffix) {
  using T = int32_t;
  SAME("round", a & 1);
  SAME("signed", -a);
}

template <class Format>
void add_narrow_float_loops(Loops& loops, const std::string& suffix) {
  LOOP("round", float, float, float, float, Format::decode(Format::encode(a)));
  LOOP("encode", int32_t, float, float, float, Format::encode(a));
  LOOP("decode", float, int32_t, int32_t, int32_t, Format::decode(a));
}

}  // namespace

void add_elementwise_loops(Loops& loops) {
  add_integer_loops<int32_t>(loops, ".i32");
  add_integer_loops<int64_t>(loops, ".i64");
  add_float_loops<float>(loops, ".f32");
  add_float_loops<double>(loops, ".f64");
  add_conversions<int32_t>(loops, ".i32");
  add_conversions<uint32_t>(loops, ".u32");
  add_conversions<int64_t>(loops, ".i64");
  add_conversions<uint64_t>(loops, ".u64");
  add_conversions<float>(loops, ".f32");
  add_conversions<double>(loops, ".f64");
  add_boolean_loops(loops, ".i1");
  add_narrow_integer_loops<int8_t>(loops, ".i8");
  add_narrow_integer_loops<int16_t>(loops, ".i16");
  for_each_narrow_float([&](auto format, std::string name) {
    add_narrow_float_loops<decltype(format)>(loops, "." + name);
  });
}
