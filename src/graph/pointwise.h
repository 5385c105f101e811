// The table of the public pointwise operations, and the rules for their types.
#pragma once

#include <span>

#include "treadle/pointwise.h"

namespace treadle::graph {

/// What an operation computes in, and what it gives.
enum class Signature { kAny, kNumbers, kFloats, kComparison, kLogic };

// X(name, text, arguments, signature, formula)
//
// src/codegen/lowering.cpp makes the formula from the arguments a, b and c.
// clang-format off
#define TREADLE_POINTWISE(X)                                                                \
  X(kIdentity,         "identity",           1, kAny,        a)                             \
  X(kAbs,              "abs",                1, kNumbers,    call(Op::kAbs, a))             \
  X(kNeg,              "neg",                1, kNumbers,    -a)                            \
  X(kCeil,             "ceil",               1, kNumbers,    whole(Op::kCeil, a))           \
  X(kFloor,            "floor",              1, kNumbers,    whole(Op::kFloor, a))          \
  X(kExp,              "exp",                1, kFloats,     call(Op::kExp, a))             \
  X(kLog,              "log",                1, kFloats,     call(Op::kLog, a))             \
  X(kSqrt,             "sqrt",               1, kFloats,     call(Op::kSqrt, a))            \
  X(kRsqrt,            "rsqrt",              1, kFloats,     call(Op::kRsqrt, a))           \
  X(kReciprocal,       "reciprocal",         1, kFloats,     1.0 / a)                       \
  X(kSin,              "sin",                1, kFloats,     call(Op::kSin, a))             \
  X(kCos,              "cos",                1, kFloats,     call(Op::kCos, a))             \
  X(kTan,              "tan",                1, kFloats,     call(Op::kTan, a))             \
  X(kErf,              "erf",                1, kFloats,     call(Op::kErf, a))             \
  X(kLogicalNot,       "logical_not",        1, kLogic,      !a)                            \
  X(kRelu,             "relu",               1, kNumbers,    relu(a, options))              \
  X(kTanh,             "tanh",               1, kFloats,     call(Op::kTanh, a))            \
  X(kSigmoid,          "sigmoid",            1, kFloats,     call(Op::kSigmoid, a))         \
  X(kElu,              "elu",                1, kFloats,     elu(a, options))               \
  X(kGelu,             "gelu",               1, kFloats,     a * call(Op::kNormalCdf, a))   \
  X(kGeluTanh,         "gelu_tanh",          1, kFloats,     gelu_tanh(a))                  \
  X(kSoftplus,         "softplus",           1, kFloats,     softplus(a, options))          \
  X(kSwish,            "swish",              1, kFloats,     swish(a, options))             \
  X(kReluBackward,     "relu_backward",      2, kFloats,     backward())                    \
  X(kTanhBackward,     "tanh_backward",      2, kFloats,     backward())                    \
  X(kSigmoidBackward,  "sigmoid_backward",   2, kFloats,     backward())                    \
  X(kEluBackward,      "elu_backward",       2, kFloats,     backward())                    \
  X(kGeluBackward,     "gelu_backward",      2, kFloats,     backward())                    \
  X(kGeluTanhBackward, "gelu_tanh_backward", 2, kFloats,     backward())                    \
  X(kSoftplusBackward, "softplus_backward",  2, kFloats,     backward())                    \
  X(kSwishBackward,    "swish_backward",     2, kFloats,     backward())                    \
  X(kAdd,              "add",                2, kNumbers,    a + b)                         \
  X(kSub,              "sub",                2, kNumbers,    a - b)                         \
  X(kMul,              "mul",                2, kNumbers,    a * b)                         \
  X(kDiv,              "div",                2, kNumbers,    a / b)                         \
  X(kAddSquare,        "add_square",         2, kNumbers,    a + b * b)                     \
  X(kMax,              "max",                2, kNumbers,    call(Op::kMax, a, b))          \
  X(kMin,              "min",                2, kNumbers,    call(Op::kMin, a, b))          \
  X(kMod,              "mod",                2, kNumbers,    call(Op::kModulo, a, b))       \
  X(kPow,              "pow",                2, kFloats,     call(Op::kPow, a, b))          \
  X(kLogicalAnd,       "logical_and",        2, kLogic,      call(Op::kAnd, a, b))          \
  X(kLogicalOr,        "logical_or",         2, kLogic,      call(Op::kOr, a, b))           \
  X(kEqual,            "equal",              2, kComparison, a == b)                        \
  X(kNotEqual,         "not_equal",          2, kComparison, !(a == b))                     \
  X(kGreater,          "greater",            2, kComparison, b < a)                         \
  X(kGreaterEqual,     "greater_equal",      2, kComparison, b <= a)                        \
  X(kLess,             "less",               2, kComparison, a < b)                         \
  X(kLessEqual,        "less_equal",         2, kComparison, a <= b)                        \
  X(kSelect,           "select",             3, kAny,        select(a, b, c))               \
  X(kHash,             "hash",               2, kNumbers,    call(Op::kHash, a, b))
// clang-format on

struct PointwiseFacts {
  const char* name;
  int arguments;
  Signature signature;
};

/// Throws InvalidArgument for a number that is no operation.
PointwiseFacts facts_of(Pointwise operation);
const char* name_of(Reduction mode);

/// The activation of a backward form, and any other operation itself.
Pointwise forward_of(Pointwise operation);

/// Refuses a wrong count of arguments, and options that are wrong or not the operation's own.
void check_pointwise(Pointwise operation, std::size_t arguments, const PointwiseOptions& options);

/// The held type in which an operation on arguments of these types is computed.
DataType compute_type(Pointwise operation, std::span<const DataType> arguments,
                      const PointwiseOptions& options);
DataType result_type(Pointwise operation, std::span<const DataType> arguments,
                     const PointwiseOptions& options);

/// The type of a reduction's running totals.
DataType compute_type(Reduction mode, DataType argument, std::optional<DataType> result);

}  // namespace treadle::graph
