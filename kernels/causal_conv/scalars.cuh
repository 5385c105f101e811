// Single elements, of types that are known only at run time, and the activation.
#pragma once

#include "causal_conv/parameters.h"
#include "pointwise/functions.cuh"
#include "tile/ptx/thread.cuh"

namespace treadle::causal_conv {

using tile::multiply_add;

__forceinline__ i64 thread_number(int block_threads) {
  return i64{tile::block_index()} * block_threads + tile::thread_index();
}

__forceinline__ float read(const View& view, i64 batch, i64 channel, i64 token) {
  const i64 offset = view.offset(batch, channel, token);
  if (view.type == Type::kFloat32) return static_cast<const float*>(view.data)[offset];
  const u16 bits = static_cast<const u16*>(view.data)[offset];
  return view.type == Type::kFloat16 ? tile::to_float(Float16{bits})
                                     : tile::to_float(BFloat16{bits});
}

__forceinline__ void write(const View& view, i64 batch, i64 channel, i64 token, float value) {
  const i64 offset = view.offset(batch, channel, token);
  if (view.type == Type::kFloat32) {
    static_cast<float*>(view.data)[offset] = value;
    return;
  }
  static_cast<u16*>(view.data)[offset] = static_cast<u16>(
      view.type == Type::kFloat16 ? tile::pack<Float16>(value, 0) : tile::pack<BFloat16>(value, 0));
}

__forceinline__ i64 read_integer(const View& view, i64 batch, i64 index) {
  const i64 offset = view.offset(batch, 0, index);
  return view.type == Type::kInt64 ? static_cast<const i64*>(view.data)[offset]
                                   : static_cast<const int*>(view.data)[offset];
}

__forceinline__ float read_bias(const Parameters& p, int channel) {
  return p.bias.exists() && channel < p.channels ? read(p.bias, 0, channel, 0) : 0;
}

__forceinline__ float activate(bool silu, float z) { return silu ? z * pointwise::sigmoid(z) : z; }

/// The gradient at `z`, given that at its activation.
__forceinline__ float slope_at(bool silu, float z, float gradient) {
  if (!silu) return gradient;
  const float gate = pointwise::sigmoid(z);
  const float gated = gradient * gate;
  return multiply_add(gated, multiply_add(-z, gate, z), gated);
}

}  // namespace treadle::causal_conv
