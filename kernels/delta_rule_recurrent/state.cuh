// A slab of a state in registers.
//
// A warp holds one axis whole ("along"), so that sums over it need shuffles alone, and 8 or 16
// places of the other ("across"). A thread holds blocks of 4 x 4, which suit accesses of 16 bytes
// whichever axis is innermost in memory.
#pragma once

#include "delta_rule_recurrent/channels.cuh"

namespace treadle::recurrent {

using Four = tile::Floats<4>;

enum class Axis { kNone, kAlong, kAcross };

/// A matrix of floats. Null stands for zeros, and takes no stores.
struct Matrix {
  float* data;
  i64 along_stride, across_stride;

  /// One head of a view of (N, HV, K, V).
  __forceinline__ static Matrix of(const View& view, i64 index, i32 head, bool along_keys) {
    float* data = static_cast<float*>(view.data);
    return {data == nullptr || index < 0 ? nullptr : data + view.offset(index, head),
            view.strides[along_keys ? 2 : 3], view.strides[along_keys ? 3 : 2]};
  }
};

/// kVectors is the axis of stride 1 in every Matrix, if all are aligned and without gaps.
template <int kAlong, int kAcross, int kWarps, Axis kVectors>
class State {
 public:
  static constexpr int kLanes = lanes_along(kAlong);
  static constexpr int kWidth = warp_width(kAlong);
  static constexpr int kSlabs = tile::ceil_div(kAcross, kWarps* kWidth);

  __forceinline__ explicit State(int slab)
      : lane_(lane_index() / kLaneStep % kLanes),
        warp_first_((slab * kWarps + warp_index()) * kWidth) {
    first_ = warp_first_ + 4 * (kLaneStep == 1 ? lane_index() / kLanes : lane_index() % kLaneStep);
  }

  /// Whether the warp holds anything.
  __forceinline__ bool is_active() const { return warp_first_ < kAcross; }

  __forceinline__ void load(const Matrix& from) {
    for_each([&](int i, int j) { held_[i][j] = 0; });
    if (from.data == nullptr) return;
    for_each([&](int i, int j) {
      if (!starts_access(i, j)) return;
      if constexpr (kVectors == Axis::kNone) {
        held_[i][j] = *address(from, i, j);
      } else {
        const Four four = *reinterpret_cast<const Four*>(address(from, i, j));
#pragma unroll
        for (int n = 0; n < 4; ++n) neighbour(i, j, n) = four.values[n];
      }
    });
  }

  __forceinline__ void store(const Matrix& to) {
    if (to.data == nullptr) return;
    for_each([&](int i, int j) {
      if (!starts_access(i, j)) return;
      if constexpr (kVectors == Axis::kNone) {
        *address(to, i, j) = held_[i][j];
      } else {
        *reinterpret_cast<Four*>(address(to, i, j)) = {
            {neighbour(i, j, 0), neighbour(i, j, 1), neighbour(i, j, 2), neighbour(i, j, 3)}};
      }
    });
  }

  /// This thread's places of a staged row that runs across.
  __forceinline__ Four across(const float* row) const {
    return *reinterpret_cast<const Four*>(row + first_);
  }

  /// Writes this thread's places of a row that runs across. The lanes that share them take one
  /// each.
  template <Type kType>
  __forceinline__ void write_across(const View& view, i64 offset, const Four& row) const {
    float value = row.values[0];
#pragma unroll
    for (int j = 1; j < 4; ++j) value = lane_ == j ? row.values[j] : value;
    if (lane_ >= 4 || first_ + lane_ >= kAcross) return;
    tile::store_value(view.data, kType, offset + (first_ + lane_) * view.strides[3], value);
  }

  __forceinline__ void scale_along(const float* factors) {
    with_row(factors, [&](int i, int j, float factor) { held_[i][j] *= factor; });
  }
  __forceinline__ void scale_across(const Four& factors) {
    for_each([&](int i, int j) { held_[i][j] *= factors.values[j]; });
  }
  __forceinline__ void add_outer(const float* row, const Four& other) {
    with_row(row, [&](int i, int j, float x) { held_[i][j] += x * other.values[j]; });
  }

  /// The sums along of its products with a staged row.
  __forceinline__ Four times(const float* row) const {
    Four sums = {};
    with_row(row, [&](int i, int j, float x) { sums.values[j] += x * held_[i][j]; });
    return sum_along(sums);
  }

  /// The same, element by element with a matrix.
  __forceinline__ Four times(const Matrix& other) const {
    Four sums = {};
    for_each([&](int i, int j) {
      if (is_inside(i, j)) sums.values[j] += *address(other, i, j) * held_[i][j];
    });
    return sum_along(sums);
  }

 private:
  static constexpr int kHeld = padded(kAlong) / kLanes;
  /// Between lanes that differ along. Adjacent lanes follow the axis of stride 1.
  static constexpr int kLaneStep = kVectors == Axis::kAlong ? 1 : kWarpThreads / kLanes;

  template <class Body>
  __forceinline__ static void for_each(Body body) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) body(i, j);
    }
  }

  template <class Body>
  __forceinline__ void with_row(const float* row, Body body) const {
    Four four = {};
    for_each([&](int i, int j) {
      if (i % 4 == 0 && j == 0) four = *reinterpret_cast<const Four*>(row + place(i));
      body(i, j, four.values[i % 4]);
    });
  }

  __forceinline__ static Four sum_along(Four sums) {
#pragma unroll
    for (int mask = kLaneStep; mask < kLaneStep * kLanes; mask *= 2) {
#pragma unroll
      for (float& sum : sums.values) sum += tile::shuffle_xor(sum, mask);
    }
    return sums;
  }

  __forceinline__ int place(int i) const { return i / 4 * 4 * kLanes + i % 4 + 4 * lane_; }
  __forceinline__ bool is_inside(int i, int j) const {
    return (kAlong == padded(kAlong) || place(i) < kAlong) &&
           (kAcross == kSlabs * kWarps * kWidth || first_ + j < kAcross);
  }
  __forceinline__ bool starts_access(int i, int j) const {
    return (kVectors != Axis::kAlong || i % 4 == 0) && (kVectors != Axis::kAcross || j == 0) &&
           is_inside(i, j);
  }
  __forceinline__ float& neighbour(int i, int j, int n) {
    return kVectors == Axis::kAlong ? held_[(i + n) % kHeld][j] : held_[i][(j + n) % 4];
  }
  /// Matrices with vectors have no gaps, so their offsets are constants.
  __forceinline__ float* address(const Matrix& matrix, int i, int j) const {
    if constexpr (kVectors == Axis::kAlong) return matrix.data + ((first_ + j) * kAlong + place(i));
    if constexpr (kVectors == Axis::kAcross) return matrix.data + (place(i) * kAcross + first_ + j);
    return matrix.data + unhoisted(place(i)) * matrix.along_stride +
           unhoisted(first_ + j) * matrix.across_stride;
  }

  float held_[kHeld][4];
  int lane_, warp_first_, first_;
};

/// Which slab of which head a block works on.
struct Task {
  i32 slab, head, index;

  __forceinline__ static Task of(i32 number, int slabs, i32 heads) {
    return {number % slabs, number / slabs % heads, number / slabs / heads};
  }
};

}  // namespace treadle::recurrent
