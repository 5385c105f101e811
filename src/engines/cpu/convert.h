// Moves elements between tensors of any type and stride, and dense rows of float or double.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "engines/cpu/vector.h"
#include "tile/scalars.h"
#include "treadle/tensor.h"

namespace treadle::engines::cpu {

/// Keeps a finite value finite: the lowest double, used as a mask, must not become -inf.
template <class T>
T saturate(double value) {
  constexpr double kLargest = std::numeric_limits<T>::max();
  return static_cast<T>(std::isinf(value) ? value : std::clamp(value, -kLargest, kLargest));
}

template <class T>
inline constexpr DataType kDataType = sizeof(T) == 4 ? DataType::kFloat32 : DataType::kFloat64;

/// Evenly spaced elements of a tensor of floats, 8-bit integers or booleans.
struct Elements {
  void* base;
  DataType type;
  std::int64_t first;
  std::int64_t stride;
};

/// A block of a tensor: its first row, and the step to the next.
struct Block {
  Elements first_row;
  std::int64_t row_stride;
  std::int64_t rows, columns;
  /// For rows that are not evenly spaced: how far each lies from `first_row`, in place of the step.
  const std::int64_t* row_offsets = nullptr;

  [[nodiscard]] std::int64_t offset_of(std::int64_t row) const {
    return row_offsets != nullptr ? row_offsets[row] : row * row_stride;
  }

  [[nodiscard]] Block band(std::int64_t first, std::int64_t count) const {
    Block part = *this;
    part.rows = count;
    if (row_offsets != nullptr) {
      part.row_offsets += first;
    } else {
      part.first_row.first += first * row_stride;
    }
    return part;
  }
};

TREADLE_BEGIN_VECTOR_CODE

/// One 16-bit or 32-bit pattern for each lane of a float vector.
using Words = Vector<std::uint32_t>;
using HalfWords = Vector<std::uint16_t, kLanes<float>>;

inline Words bits_of(Vector<float> x) { return __builtin_bit_cast(Words, x); }
inline Vector<float> from_bits(Words bits) { return __builtin_bit_cast(Vector<float>, bits); }

/// What turns a float16 exponent into a float one, and the bits of some float16 limits as floats.
inline constexpr std::uint32_t kRebias = (127U - 15U) << 23U;
inline constexpr std::uint32_t kLeastNormalFloat16 = (127U - 14U) << 23U;
inline constexpr std::uint32_t kBeyondFloat16 = (127U + 16U) << 23U;
inline constexpr std::uint32_t kInfinityBits = 0xFFU << 23U;

inline Vector<float> from_float16(Words half) {
  const Words normal = ((half & 0x7FFFU) << 13U) + kRebias;
  // Gives a subnormal the leading one of the least exponent, then subtracts it.
  const Words subnormal = bits_of(from_bits(normal + (1U << 23U)) - 0x1p-14F);
  const Words finite = normal < kLeastNormalFloat16 ? subnormal : normal;
  const Words magnitude = normal >= kBeyondFloat16 ? normal | kInfinityBits : finite;
  return from_bits(magnitude | ((half & 0x8000U) << 16U));
}

/// Drops the lowest kDropped bits, rounding to nearest and ties to even.
template <unsigned kDropped>
inline Words round_off(Words bits) {
  return (bits + ((1U << (kDropped - 1)) - 1U) + ((bits >> kDropped) & 1U)) >> kDropped;
}

inline Words to_float16(Vector<float> x) {
  const Words magnitude = bits_of(x) & 0x7FFFFFFFU;
  // Floats next to 0.5 are spaced as float16 subnormals are, so the addition does the rounding.
  const Words subnormal = bits_of(from_bits(magnitude) + 0.5F) & 0x7FFU;
  Words half = magnitude < kLeastNormalFloat16 ? subnormal : round_off<13>(magnitude - kRebias);
  half = magnitude >= kBeyondFloat16 ? Words{} + 0x7C00U : half;
  half = magnitude > kInfinityBits ? Words{} + 0x7E00U : half;
  return half | ((bits_of(x) >> 16U) & 0x8000U);
}

inline Vector<float> from_bfloat16(Words half) { return from_bits(half << 16U); }

inline Words to_bfloat16(Vector<float> x) {
  const Words bits = bits_of(x);
  return (bits & 0x7FFFFFFFU) > kInfinityBits ? Words{} + 0x7FC0U : round_off<16>(bits);
}

inline Vector<float> from_e4m3(Words byte) {
  // As a float16 with the same exponent field it is 2^8 too small, and that holds for subnormals.
  const Vector<float> value = from_float16((byte & 0x80U) << 8U | (byte & 0x7FU) << 7U) * 0x1p8F;
  return (byte & 0x7FU) == 0x7FU ? broadcast(std::numeric_limits<float>::quiet_NaN()) : value;
}

/// A vector of floats from the first kCount of adjacent 8-bit or 16-bit floats.
template <int kCount, class Stored>
inline Vector<float> widen(const Stored* from) {
  Vector<decltype(from->bits), kLanes<float>> narrow = {};
  std::memcpy(&narrow, from, kCount * sizeof(Stored));
  const Words words = __builtin_convertvector(__builtin_convertvector(narrow, HalfWords), Words);
  if constexpr (std::is_same_v<Stored, tile::Float16>) return from_float16(words);
  if constexpr (std::is_same_v<Stored, tile::BFloat16>) return from_bfloat16(words);
  if constexpr (std::is_same_v<Stored, tile::Float8E4M3>) return from_e4m3(words);
  return from_float16(words << 8U);  // E5M2 is the upper half of a float16.
}

/// One vector from adjacent elements of another type.
template <class T, class Stored>
inline Vector<T> load_as(const Stored* from) {
  if constexpr (std::is_same_v<Stored, T>) {
    return load(from);
  } else if constexpr (std::is_class_v<Stored>) {
    std::array<float, kLanes<float>> floats;
    store(floats.data(), widen<kLanes<T>>(from));
    return load_as<T>(floats.data());
  } else {
    std::array<T, kLanes<T>> lanes;
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      if constexpr (sizeof(Stored) > sizeof(T)) {
        lanes[lane] = saturate<T>(from[lane]);
      } else {
        lanes[lane] = from[lane];
      }
    }
    return load(lanes.data());
  }
}

template <class T, class Stored>
inline void store_as(Stored* to, Vector<T> vector) {
  if constexpr (std::is_same_v<Stored, T>) {
    store(to, vector);
  } else if constexpr (sizeof(Stored) == 2) {
    std::array<float, kLanes<float>> floats = {};
    store_as<T>(floats.data(), vector);
    const Words words = std::is_same_v<Stored, tile::Float16> ? to_float16(load(floats.data()))
                                                              : to_bfloat16(load(floats.data()));
    const HalfWords halves = __builtin_convertvector(words, HalfWords);
    std::memcpy(&to->bits, &halves, kLanes<T> * sizeof(Stored));
  } else {
    for (int lane = 0; lane < kLanes<T>; ++lane) to[lane] = static_cast<Stored>(vector[lane]);
  }
}

/// Adjacent elements must be fewer than 2 * kRun. They go in runs of fixed size, which need no
/// call.
template <int kRun, class Stored>
inline void copy_few(const Stored* from, std::int64_t from_stride, int count, Stored* to,
                     std::int64_t to_stride) {
  if (from_stride != 1 || to_stride != 1) {
    for (int i = 0; i < count; ++i) to[i * to_stride] = from[i * from_stride];
    return;
  }
#pragma GCC unroll 8
  for (int run = kRun; run > 0; run /= 2) {
    if ((count & run) == 0) continue;
    std::memcpy(to, from, run * sizeof(Stored));
    from += run;
    to += run;
  }
}

template <class Stored, class T>
inline void read_row(const Stored* from, std::int64_t stride, std::int64_t count, T* to) {
  std::int64_t i = 0;
  for (; stride == 1 && i + kLanes<T> <= count; i += kLanes<T>) store(to + i, load_as<T>(from + i));
  for (; i < count; i += kLanes<T>) {
    const auto lanes = static_cast<int>(std::min<std::int64_t>(kLanes<T>, count - i));
    if constexpr (std::is_same_v<Stored, T>) {
      store(to + i, Vector<T>{});
      copy_few<kLanes<T> / 2>(from + i * stride, stride, lanes, to + i, 1);
    } else {
      std::array<Stored, kLanes<T>> gathered = {};
      copy_few<kLanes<T> / 2>(from + i * stride, stride, lanes, gathered.data(), 1);
      store(to + i, load_as<T>(gathered.data()));
    }
  }
}

template <class Stored, class T>
void read_as(const Block& block, T* to, std::int64_t to_stride) {
  const Stored* from = static_cast<const Stored*>(block.first_row.base) + block.first_row.first;
  for (std::int64_t row = 0; row < block.rows; ++row) {
    read_row(from + block.offset_of(row), block.first_row.stride, block.columns,
             to + row * to_stride);
  }
}

template <class Stored, class T>
void write_as(const T* from, std::int64_t count, const Elements& elements) {
  Stored* to = static_cast<Stored*>(elements.base) + elements.first;
  const std::int64_t stride = elements.stride;
  std::int64_t i = 0;
  for (; stride == 1 && i + kLanes<T> <= count; i += kLanes<T>) store_as<T>(to + i, load(from + i));
  for (; i < count; i += kLanes<T>) {
    const auto lanes = static_cast<int>(std::min<std::int64_t>(kLanes<T>, count - i));
    std::array<Stored, kLanes<T>> converted;
    store_as<T>(converted.data(), load(from + i));
    copy_few<kLanes<T> / 2>(converted.data(), 1, lanes, to + i * stride, stride);
  }
}

/// Reads the block and nothing beyond it, then pads each row with zeros to a whole vector. False
/// becomes 0 and true something positive.
template <class T>
inline void read(const Block& from, T* to, std::int64_t to_stride) {
  switch (from.first_row.type) {
    case DataType::kFloat64:
      return read_as<double>(from, to, to_stride);
    case DataType::kFloat32:
      return read_as<float>(from, to, to_stride);
    case DataType::kFloat16:
      return read_as<tile::Float16>(from, to, to_stride);
    case DataType::kBFloat16:
      return read_as<tile::BFloat16>(from, to, to_stride);
    case DataType::kFloat8E4M3:
      return read_as<tile::Float8E4M3>(from, to, to_stride);
    case DataType::kFloat8E5M2:
      return read_as<tile::Float8E5M2>(from, to, to_stride);
    case DataType::kInt8:
      return read_as<std::int8_t>(from, to, to_stride);
    default:
      return read_as<std::uint8_t>(from, to, to_stride);
  }
}

template <class T>
inline void read(const Elements& from, std::int64_t count, T* to) {
  read(Block{from, 0, 1, count}, to, 0);
}

template <class T>
T read_one(const Elements& from) {
  std::array<T, kLanes<T>> lanes;
  read(from, 1, lanes.data());
  return lanes[0];
}

/// Writes `count` elements of any float type. `from` must be padded to a whole vector.
template <class T>
inline void write(const T* from, std::int64_t count, const Elements& to) {
  switch (to.type) {
    case DataType::kFloat64:
      return write_as<double>(from, count, to);
    case DataType::kFloat16:
      return write_as<tile::Float16>(from, count, to);
    case DataType::kBFloat16:
      return write_as<tile::BFloat16>(from, count, to);
    default:
      return write_as<float>(from, count, to);
  }
}

template <class T>
void write_one(T value, const Elements& to) {
  const std::array<T, kLanes<T>> lanes = {value};
  write(lanes.data(), 1, to);
}

TREADLE_END_VECTOR_CODE
}  // namespace treadle::engines::cpu
