// The primitive operations of an expression. The device text, the CPU's evaluator and the
// derivative are all made from this one table.
#pragma once

namespace treadle::codegen {

/// The types that an operation is defined on.
enum class Domain {
  kFloats,
  /// Floats and integers.
  kNumbers,
  /// Takes numbers and gives bool.
  kComparison,
  kBooleans,
  /// Two values of any type, and a bool.
  kChoice,
};

// X(name, function, arguments, domain, tangent)
//
// The function is defined in kernels/pointwise/arithmetic.h, or else in both functions.cuh beside
// it and src/engines/cpu/functions.h. The tangent is the change in the result y, given the changes
// da and db in the arguments a and b; c is the third argument.
// clang-format off
#define TREADLE_OPERATIONS(X)                                                                      \
  X(kAdd,       add,           2, kNumbers,    da + db)                                            \
  X(kSubtract,  subtract,      2, kNumbers,    da - db)                                            \
  X(kMultiply,  multiply,      2, kNumbers,    da * b + db * a)                                    \
  X(kDivide,    divide,        2, kNumbers,    (da - db * y) / b)                                  \
  X(kModulo,    modulo,        2, kNumbers,    da - db * ((a - y) / b))                            \
  X(kMax,       larger_of,     2, kNumbers,    select(db, da, a < b))                              \
  X(kMin,       smaller_of,    2, kNumbers,    select(db, da, b < a))                              \
  X(kHash,      hash,          2, kNumbers,    {})                                                 \
  X(kNegate,    negate,        1, kNumbers,    -da)                                                \
  X(kAbs,       magnitude,     1, kNumbers,    select(da, select(-da, {}, a < 0.0), 0.0 < a))      \
  X(kCeil,      ceil,          1, kFloats,     {})                                                 \
  X(kFloor,     floor,         1, kFloats,     {})                                                 \
  X(kPow,       pow,           2, kFloats,     select({}, da * (b * call(kPow, a, b - 1.0)), b == 0.0) + \
                                               select({}, db * (y * call(kLog, a)), a == 0.0))     \
  X(kExp,       exp,           1, kFloats,     da * y)                                             \
  X(kExpm1,     expm1,         1, kFloats,     da * call(kExp, a))                                 \
  X(kLog,       log,           1, kFloats,     da / a)                                             \
  X(kSqrt,      sqrt,          1, kFloats,     da * (0.5 / y))                                     \
  X(kRsqrt,     rsqrt,         1, kFloats,     da * (-0.5 * y * y * y))                            \
  X(kSin,       sin,           1, kFloats,     da * call(kCos, a))                                 \
  X(kCos,       cos,           1, kFloats,     -da * call(kSin, a))                                \
  X(kTan,       tan,           1, kFloats,     da * (1.0 + y * y))                                 \
  X(kErf,       erf,           1, kFloats,     da * (kErfSlope * call(kExp, -a * a)))              \
  X(kNormalCdf, normal_cdf,    1, kFloats,     da * (kNormalSlope * call(kExp, -0.5 * a * a)))     \
  X(kTanh,      tanh,          1, kFloats,     da * (1.0 - y * y))                                 \
  X(kSigmoid,   sigmoid,       1, kFloats,     da * (y * call(kSigmoid, -a)))                      \
  X(kSoftplus,  softplus,      1, kFloats,     da * call(kSigmoid, a))                             \
  X(kEqual,     is_equal,      2, kComparison, {})                                                 \
  X(kLess,      is_less,       2, kComparison, {})                                                 \
  X(kAtMost,    is_at_most,    2, kComparison, {})                                                 \
  X(kNot,       is_false,      1, kBooleans,   {})                                                 \
  X(kAnd,       both,          2, kBooleans,   {})                                                 \
  X(kOr,        either,        2, kBooleans,   {})                                                 \
  X(kSelect,    choose,        3, kChoice,     select(da, db, c))
// clang-format on

enum class Op {
#define TREADLE_X(name, ...) name,
  TREADLE_OPERATIONS(TREADLE_X)
#undef TREADLE_X
      kInput,
  kConstant,
  /// From one of the types that values are held in to another.
  kCast,
  /// To a value of a narrower type, which is still held in the same one.
  kRound,
};

struct OpFacts {
  const char* function;
  int arguments;
  Domain domain;
};

/// The operations that follow the table have no function, and take a value of any type.
constexpr OpFacts facts_of(Op op) {
  if (op >= Op::kInput) return {"", op >= Op::kCast ? 1 : 0, Domain::kChoice};
#define TREADLE_X(name, function, arguments, domain, tangent) \
  {#function, arguments, Domain::domain},
  constexpr OpFacts kFacts[] = {TREADLE_OPERATIONS(TREADLE_X)};
#undef TREADLE_X
  return kFacts[static_cast<int>(op)];
}

}  // namespace treadle::codegen
