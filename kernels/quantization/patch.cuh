// A thread's rectangle of a matrix, held in registers as it is stored. Transposing one costs
// nothing, as its vectors can lie along the lines or across them.
#pragma once

#include "pointwise/pack.cuh"
#include "quantization/parameters.h"
#include "tile/ptx/thread.cuh"

namespace treadle::quantization {

template <class Stored>
inline constexpr bool kIsNibble = kSameType<Stored, Float4E2M1> || kSameType<Stored, Int4>;

template <class Stored>
constexpr auto unit_value() {
  if constexpr (kIsNibble<Stored>) {
    return u8{};
  } else {
    return Stored{};
  }
}

__forceinline__ u32 narrow_e2m1(float value) {
  return narrow_e2m1(value, [](float a, float b) { return tile::minimum(a, b); });
}

/// The codes of 4 or 8 values, as above but for NaN, and with little work for the integer
/// unit, which has half the rate. A code is the sum of three ramps, of which one is on its slope,
/// and adding them to 2^23 rounds it.
template <int kCount>
__forceinline__ u32 pack_e2m1(const float* values) {
  constexpr float kWhole = 0x1p23F;
  u32 signs = 0;
  float codes[2] = {kWhole, kWhole};
#pragma unroll
  for (int i = kCount - 1; i >= 0; --i) {
    signs = signs << 4 | word(values[i]) >> 28;
    float& sum = codes[i / 4];
    sum = tile::multiply_add(sum, 16, -15 * kWhole);
#pragma unroll
    for (int ramp = 0; ramp < 3; ++ramp) {
      const float part = tile::saturate(tile::multiply_add(tile::absolute(values[i]), 0.5F, -ramp));
      sum = tile::multiply_add(part, 4 >> ramp, sum);
    }
  }
  return tile::pick_bytes(word(codes[0]), word(codes[1]), 0x5410) | (signs & 0x88888888);
}

/// Of `value(i)` for i below `kCount`, which is at least 2.
template <int kCount, class Value>
__forceinline__ float amax_of(const Value& value) {
  float most = tile::absolute(value(0));
#pragma unroll
  for (int i = 1; i < kCount; ++i) most = tile::maximum_or_nan(most, tile::absolute(value(i)));
  return most;
}

/// Where the patches of a block's threads lie in its tile. `kLanesAlong` lanes of a warp follow
/// each other along the lines.
template <PatchShape kShape, int kLanesAlong>
struct Layout {
  static constexpr int kLanesAcross = 32 / kLanesAlong;
  static constexpr int kWarpsAlong = kTileSide / kShape.length / kLanesAlong;

  static __forceinline__ Corner patch_of(Corner tile) {
    const u32 lane = static_cast<u32>(tile::thread_index()) % 32;
    const u32 warp = static_cast<u32>(tile::thread_index()) / 32;
    tile.line += (warp / kWarpsAlong * kLanesAcross + lane / kLanesAlong) * kShape.lines;
    tile.position += (warp % kWarpsAlong * kLanesAlong + lane % kLanesAlong) * kShape.length;
    return tile;
  }

  /// The bits of the thread index that differ among the holders of a block.
  static constexpr u32 sharing_bits(int lines, int length) {
    const u32 across = tile::ceil_div(tile::lesser(lines, kTileSide), kShape.lines) - 1;
    const u32 along = tile::lesser(length, kTileSide) / kShape.length - 1;
    return along % kLanesAlong + across % kLanesAcross * kLanesAlong +
           (along / kLanesAlong + across / kLanesAcross * kWarpsAlong) * 32;
  }
};

template <class Stored, PatchShape kShape, bool kAcross>
class Patch {
 public:
  /// What is outside the matrix reads as 0.
  __forceinline__ void load(const Tiles& tiles, const Matrices& tensor, Corner corner) {
    const Window window(tiles, tensor, corner);
    if (window.is_whole) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) vectors_[v] = window.vector(v);
      return;
    }
#pragma unroll 1
    for (int v = 0; v < kVectors; ++v) {
      Vector vector = {};
#pragma unroll
      for (int u = 0; u < kUnits; ++u) {
        if (!window.has(v, u)) continue;
        vector.words[u / Vector::kPerWord] |= u32{window.unit(v, u).words[0]} << shift_of(u);
      }
      push(vector);
    }
  }

  /// Leaves the patch undefined.
  __forceinline__ void store(const Tiles& tiles, const Matrices& tensor, Corner corner) {
    const Window window(tiles, tensor, corner);
    if (window.is_whole) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (sizeof(Vector) < 16) {
          window.vector(v) = vectors_[v];
        } else {
#pragma unroll
          for (u32 i = 0; i < sizeof(Vector) / 4; i += 4) {
            tile::store_global(window.vector(v).words + i, vectors_[v].words + i);
          }
        }
      }
      return;
    }
#pragma unroll 1
    for (int v = 0; v < tile::lesser(kVectors, window.vectors); ++v) {
#pragma unroll
      for (int u = 0; u < kUnits; ++u) {
        if (!window.has(v, u)) continue;
        window.unit(v, u).words[0] = vectors_[0].words[u / Vector::kPerWord] >> shift_of(u);
      }
      push({});
    }
  }

  [[nodiscard]] __forceinline__ float value(int line, int position) const {
    const Vector& vector = vectors_[kAcross ? position : line];
    const int i = kAcross ? line : position;
    if constexpr (kIsNibble<Stored>) {
      const u32 top = u32{vector.words[i / 8]} << (28 - i % 8 * 4);
      if constexpr (kSameType<Stored, Int4>) return widen_int4(top >> 28);
      // A code is a float32 with a small exponent, subnormal codes included.
      return real(static_cast<u32>(static_cast<i32>(top) >> 6) & 0x81c00000) * 0x1p126F;
    } else {
      return static_cast<float>(vector.value(i));
    }
  }

  /// The largest magnitude in a line, or a positive NaN.
  [[nodiscard]] __forceinline__ float amax(int line) const {
    if constexpr (sizeof(Stored) == 2) {
      // Words hold two positions of one line, or one position of two lines.
      const auto word = [&](int i) {
        return kAcross ? vectors_[i].words[line / 2] : vectors_[line].words[i];
      };
      pointwise::Pack<Stored, 2> most = {word(0)};
#pragma unroll
      for (int i = 1; i < (kAcross ? kVectors : kWidth / 2); ++i) {
        most.words[0] = tile::larger_magnitudes<Stored>(most.words[0], word(i));
      }
      return amax_of<2>([&](int i) { return most.value(kAcross ? line % 2 : i); });
    } else {
      return amax_of<kShape.length>([&](int j) { return value(line, j); });
    }
  }

  /// Rounds `value(line, position)`.
  template <class Value>
  __forceinline__ void fill(const Value& value) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      float values[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = kAcross ? value(i, v) : value(v, i);
      if constexpr (kIsNibble<Stored>) {
#pragma unroll
        for (int i = 0; i < kWidth; i += 8) {
          vectors_[v].words[i / 8] = pack_e2m1<tile::lesser(kWidth, 8)>(values + i);
        }
      } else {
        vectors_[v] = Vector::of(values);
      }
    }
  }

 private:
  static constexpr int kVectors = kAcross ? kShape.length : kShape.lines;
  static constexpr int kWidth = kAcross ? kShape.lines : kShape.length;
  /// A unit has an address: it is an element, or a byte of two.
  using Unit = decltype(unit_value<Stored>());
  static constexpr int kHalved = kIsNibble<Stored> ? 1 : 0;
  static constexpr int kUnits = kWidth >> kHalved;
  using Vector = pointwise::Pack<Unit, kUnits>;

  static constexpr int shift_of(int unit) { return unit % Vector::kPerWord * 8 * sizeof(Unit); }

  /// Drops the first vector. A loop that is not unrolled cannot index registers.
  __forceinline__ void push(const Vector& last) {
#pragma unroll
    for (int v = 1; v < kVectors; ++v) vectors_[v - 1] = vectors_[v];
    vectors_[kVectors - 1] = last;
  }

  struct Window {
    Unit* first;
    i64 vector_stride, unit_stride;
    int vectors, elements;
    bool is_whole;

    __forceinline__ Window(const Tiles& tiles, const Matrices& tensor, Corner corner)
        : first(static_cast<Unit*>(tensor.data) + ((tiles.start(tensor, corner.matrix) +
                                                    tensor.offset(corner.line, corner.position)) >>
                                                   kHalved)),
          vector_stride((kAcross ? tensor.position_stride : tensor.line_stride) >> kHalved),
          unit_stride(kAcross ? tensor.line_stride : tensor.position_stride),
          vectors(kAcross ? tiles.length - corner.position : tiles.lines - corner.line),
          elements(kAcross ? tiles.lines - corner.line : tiles.length - corner.position),
          is_whole(tensor.is_aligned && vectors >= kVectors && elements >= kWidth) {}

    [[nodiscard]] __forceinline__ bool has(int v, int u) const {
      return v < vectors && u << kHalved < elements;
    }
    [[nodiscard]] __forceinline__ Vector& vector(int v) const {
      return Vector::at(first, v * vector_stride);
    }
    [[nodiscard]] __forceinline__ auto& unit(int v, int u) const {
      return pointwise::Pack<Unit, 1>::at(first, v * vector_stride + u * unit_stride);
    }
  };

  Vector vectors_[kVectors] = {};
};

}  // namespace treadle::quantization
