// Single elements, of types that are known only at run time, and the activation.
#pragma once

#include "causal_conv/parameters.h"
#include "pointwise/functions.cuh"
#include "tile/ptx/thread.cuh"
#include "tile/values.cuh"

namespace treadle::causal_conv {

using tile::multiply_add;

__forceinline__ i64 thread_number(int block_threads) {
  return i64{tile::block_index()} * block_threads + tile::thread_index();
}

__forceinline__ float read(const View& view, i64 batch, i64 channel, i64 token) {
  return tile::load_value(view.data, view.type, view.offset(batch, channel, token));
}

__forceinline__ void write(const View& view, i64 batch, i64 channel, i64 token, float value) {
  tile::store_value(view.data, view.type, view.offset(batch, channel, token), value);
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
