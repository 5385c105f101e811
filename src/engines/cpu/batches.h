// The evaluator's loops, for the instruction set that the including source file chose.
#pragma once

#include <numbers>
#include <type_traits>

#include "engines/cpu/convert.h"
#include "engines/cpu/evaluator.h"
#include "engines/cpu/functions.h"
#include "engines/cpu/vector_math.h"

namespace treadle::engines::cpu {
TREADLE_BEGIN_VECTOR_CODE

using codegen::Domain;
using codegen::Op;

template <Op>
struct Scalar;
#define TREADLE_X(name, function, ...)                                                 \
  template <>                                                                          \
  struct Scalar<Op::name> {                                                            \
    static auto apply(auto... arguments) { return functions::function(arguments...); } \
  };
TREADLE_OPERATIONS(TREADLE_X)
#undef TREADLE_X

// The float functions that activations spend their time in, which no compiler vectorises.
using Floats = Vector<float>;

inline Floats on_vector(Scalar<Op::kTanh> /*op*/, Floats x) { return tanh<float>(x); }

inline Floats on_vector(Scalar<Op::kSigmoid> /*op*/, Floats x) {
  const Floats small = exp_nonpositive<float>(-larger(x, -x));
  return (x < 0 ? small : broadcast(1.0F)) / (1 + small);
}

inline Floats on_vector(Scalar<Op::kNormalCdf> /*op*/, Floats x) {
  const Floats t = larger(x, -x);
  Floats power = {};
  for (const float coefficient : pointwise::NormalTail{}.coefficients) {
    power = (power + coefficient) * t;
  }
  const Floats tail = exp_nonpositive<float>((power - 1) * std::numbers::ln2_v<float>);
  return x < 0 ? tail : 1 - tail;
}

/// A bool is read as a byte, since scratch memory past a batch's end may hold any.
template <class T>
inline T element(const void* batch, int i) {
  if constexpr (std::is_same_v<T, bool>) {
    return static_cast<const std::uint8_t*>(batch)[i] != 0;
  } else {
    return static_cast<const T*>(batch)[i];
  }
}

template <Op kOp, class T>
inline auto apply_at(const void* a, const void* b, const void* c, int i) {
  if constexpr (codegen::facts_of(kOp).arguments == 1) {
    return Scalar<kOp>::apply(element<T>(a, i));
  } else if constexpr (codegen::facts_of(kOp).arguments == 2) {
    return Scalar<kOp>::apply(element<T>(a, i), element<T>(b, i));
  } else {
    return Scalar<kOp>::apply(element<T>(a, i), element<T>(b, i), element<bool>(c, i));
  }
}

template <Op kOp, class T>
void operate(void* __restrict result, const void* a, const void* b, const void* c, int count) {
  auto* to = static_cast<decltype(apply_at<kOp, T>(a, b, c, 0))*>(result);
  if constexpr (std::is_same_v<T, float> && requires { on_vector(Scalar<kOp>{}, Floats{}); }) {
    for (int i = 0; i < count; i += kLanes<T>) {
      store(to + i, on_vector(Scalar<kOp>{}, load(static_cast<const T*>(a) + i)));
    }
  } else {
    const int whole = (count + kBatchGroup - 1) & -kBatchGroup;
    for (int i = 0; i < whole; ++i) to[i] = apply_at<kOp, T>(a, b, c, i);
  }
}

template <Op kOp, class T>
BatchOperation operation_on() {
  constexpr Domain kDomain = codegen::facts_of(kOp).domain;
  constexpr bool kIsBool = std::is_same_v<T, bool>;
  if constexpr (kDomain == Domain::kChoice ||
                (kDomain == Domain::kFloats ? std::is_floating_point_v<T>
                                            : kIsBool == (kDomain == Domain::kBooleans))) {
    return operate<kOp, T>;
  } else {
    return nullptr;
  }
}

template <class To, class From>
void cast_batch(void* __restrict result, const void* a, const void* /*b*/, const void* /*c*/,
                int count) {
  for (int i = 0; i < count; ++i) {
    static_cast<To*>(result)[i] = pointwise::cast<To>(element<From>(a, i));
  }
}

// NOLINTBEGIN(bugprone-branch-clone,bugprone-signed-char-misuse)
template <class Stored>
void read_batch(const void* from, std::int64_t stride, int count, void* to) {
  using Held = pointwise::Held<Stored>;
  auto* values = static_cast<Held*>(to);
  const auto* elements = static_cast<const Stored*>(from);
  if (stride == 0 && count > 1) {
    read_batch<Stored>(from, 0, 1, to);
    std::fill_n(values + 1, count - 1, values[0]);
  } else if constexpr (sizeof(Stored) == 2) {
    const int whole = count & -kLanes<float>;
    read_row(elements, stride, whole, values);
    if (whole == count) return;
    std::array<float, kLanes<float>> rest;
    read_row(elements + whole * stride, stride, count - whole, rest.data());
    std::copy_n(rest.data(), count - whole, values + whole);
  } else if constexpr (std::is_class_v<Stored>) {
    for (int i = 0; i < count; ++i) {
      values[i] = pointwise::Float8Bits<Stored>::widen(elements[i * stride].bits);
    }
  } else {
    for (int i = 0; i < count; ++i) values[i] = element<Stored>(elements + i * stride, 0);
  }
}
// NOLINTEND(bugprone-branch-clone,bugprone-signed-char-misuse)

template <class Stored>
void write_batch(const void* from, int count, void* to, std::int64_t stride) {
  const auto* values = static_cast<const pointwise::Held<Stored>*>(from);
  auto* elements = static_cast<Stored*>(to);
  if constexpr (sizeof(Stored) == 2) {
    const int whole = count & -kLanes<float>;
    write_as<Stored>(values, whole, {elements, {}, 0, stride});
    std::array<float, kLanes<float>> rest = {};
    std::copy_n(values + whole, count - whole, rest.data());
    write_as<Stored>(rest.data(), count - whole, {elements, {}, whole * stride, stride});
  } else if constexpr (std::is_class_v<Stored>) {
    for (int i = 0; i < count; ++i) {
      elements[i * stride].bits = pointwise::Float8Bits<Stored>::narrow(values[i]);
    }
  } else {
    for (int i = 0; i < count; ++i) elements[i * stride] = pointwise::cast<Stored>(values[i]);
  }
}

template <class Stored>
void round_batch(void* result, const void* a, const void* /*b*/, const void* /*c*/, int count) {
  std::array<Stored, kBatchElements> narrow;
  write_batch<Stored>(a, count, narrow.data(), 1);
  read_batch<Stored>(narrow.data(), 1, count, result);
}

template <class Body>
auto with_stored_type(DataType type, const Body& body) {
  switch (type) {
    case DataType::kFloat16:
      return body(tile::Float16{});
    case DataType::kBFloat16:
      return body(tile::BFloat16{});
    case DataType::kFloat8E4M3:
      return body(tile::Float8E4M3{});
    case DataType::kFloat8E5M2:
      return body(tile::Float8E5M2{});
    case DataType::kInt8:
      return body(std::int8_t{});
    case DataType::kUInt8:
      return body(std::uint8_t{});
    default:
      return with_held_type(type, body);
  }
}

inline BatchOperation operation_for(const codegen::Term& term, DataType argument) {
  if (term.op == Op::kRound) {
    return with_stored_type(term.type, []<class T>(T) -> BatchOperation { return round_batch<T>; });
  }
  return with_held_type(argument, [&]<class T>(T) -> BatchOperation {
    switch (term.op) {
#define TREADLE_X(name, ...) \
  case Op::name:             \
    return operation_on<Op::name, T>();
      TREADLE_OPERATIONS(TREADLE_X)
#undef TREADLE_X
      default:
        return with_held_type(term.type,
                              []<class To>(To) -> BatchOperation { return cast_batch<To, T>; });
    }
  });
}

inline BatchReader reader_for(DataType type) {
  return with_stored_type(type, []<class T>(T) -> BatchReader { return read_batch<T>; });
}

inline BatchWriter writer_for(DataType type) {
  return with_stored_type(type, []<class T>(T) -> BatchWriter { return write_batch<T>; });
}

TREADLE_END_VECTOR_CODE
}  // namespace treadle::engines::cpu
