// A block does one tile, and a thread a patch of 4 lines by 16, which is the shortest block and the
// run of the Hadamard rotation. Threads that share a block meet by shuffles, and then once in
// shared memory if they are of several warps. So x is read once, unless a maximum spans tiles.
#pragma once

#include "quantization/patch.cuh"

namespace treadle::quantization {

/// Over the threads whose indices differ only in `kBits`. The whole block takes part.
template <u32 kBits, int kCount>
__forceinline__ void share_maxima(float (&maxima)[kCount], float* shared) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) {
    if ((kBits & bit) == 0) continue;
#pragma unroll
    for (float& one : maxima) one = tile::maximum_or_nan(one, tile::shuffle_xor(one, bit));
  }
  if constexpr (kBits >= 32) {
    const int thread = tile::thread_index();
#pragma unroll
    for (int i = 0; i < kCount; ++i) shared[i * kThreads + thread] = maxima[i];
    tile::sync_block();
#pragma unroll
    for (int other = 32; other < kThreads; other += 32) {
      if ((other & ~kBits) != 0) continue;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        maxima[i] = tile::maximum_or_nan(maxima[i], shared[i * kThreads + (thread ^ other)]);
      }
    }
  }
}

template <QuantizeConfig kConfig, class Wide, class Stored>
class Quantizer {
 public:
  __forceinline__ Quantizer(const QuantizeParameters& parameters, i32 index)
      : p_(parameters), corner_(Threads::patch_of(p_.tiles.corner(index))) {
    x_.load(p_.tiles, p_.wide, corner_);
    if constexpr (kConfig.rotates) {
#pragma unroll
      for (int i = 0; i < kShape.lines; ++i) {
#pragma unroll
        for (int j = 0; j < kShape.length; ++j) rotated_[i][j] = x_.value(i, j);
        rotate_by_hadamard(rotated_[i], p_.hadamard_signs);
      }
    }
  }

  __forceinline__ void measure() const {
    float maxima[kBlocks];
    find_maxima(maxima);
    if constexpr (kConfig.computes_global_scale) {
      float all[1] = {0};
#pragma unroll
      for (const float one : maxima) all[0] = tile::maximum_or_nan(all[0], one);
      share_maxima<kThreads - 1>(all, shared() + kShape.lines * kThreads);
      if (tile::thread_index() == 0) tile::atomic_maximum(p_.maxima, word(all[0]));
    }
    if constexpr (kConfig.spans_tiles()) {
      share_maxima<kSharingBits>(maxima, shared());
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        if (!is_inside(i) || (tile::thread_index() & kSharingBits) != 0) continue;
        tile::atomic_maximum(p_.maximum_of(corner_.matrix, line_block(i), position_block()),
                             word(maxima[i]));
      }
    }
  }

  __forceinline__ void encode() {
    float maxima[kBlocks];
    if constexpr (kConfig.spans_tiles()) {
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const u32* bits = p_.maximum_of(corner_.matrix, line_block(i), position_block());
        maxima[i] = is_inside(i) ? real(*bits) : 0;
      }
    } else {
      find_maxima(maxima);
      share_maxima<kSharingBits>(maxima, shared());
    }

    const float global = global_scale();
    const i64 start = p_.tiles.start(p_.scales, corner_.matrix) +
                      p_.scales.offset(line_block(0), position_block(), kConfig.swizzle);
    const bool starts_block = static_cast<u32>(corner_.position) % kConfig.block_length == 0 &&
                              static_cast<u32>(corner_.line) % kConfig.block_lines == 0;
    Scale scales[kBlocks];
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      scales[i] = scale_for(kConfig.recipe, tile::maximum_or_nan(maxima[i], p_.amax_floor), global);
    }
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if (!starts_block || !is_inside(i)) break;
      p_.store_scale(kConfig.recipe.scale_type, start + p_.scales.offset(i, 0, kConfig.swizzle),
                     scales[i].bits);
    }

    Patch<Stored, kShape, kConfig.values_lie_across> values;
    values.fill([&](int i, int j) { return value(i, j) * scales[i % kBlocks].multiplier; });
    values.store(p_.tiles, p_.values, corner_);
  }

 private:
  static constexpr PatchShape kShape = kQuantizedPatch;
  // Each load and store of a warp then covers whole sectors.
  using Threads = Layout<kShape, kConfig.values_lie_across ? 2 : kConfig.x_lies_across ? 4 : 8>;
  static constexpr u32 kSharingBits =
      Threads::sharing_bits(kConfig.block_lines, kConfig.block_length);
  /// That a patch has a part of.
  static constexpr int kBlocks = kConfig.block_lines == 1 ? kShape.lines : 1;

  static __forceinline__ float* shared() { return reinterpret_cast<float*>(tile::shared_memory()); }

  [[nodiscard]] __forceinline__ float value(int i, int j) const {
    return kConfig.rotates ? rotated_[i][j] : x_.value(i, j);
  }
  [[nodiscard]] __forceinline__ bool is_inside(int i) const {
    return corner_.line + i < p_.tiles.lines && corner_.position < p_.tiles.length;
  }
  [[nodiscard]] __forceinline__ i32 line_block(int i) const {
    return static_cast<u32>(corner_.line + i) / kConfig.block_lines;
  }
  [[nodiscard]] __forceinline__ i32 position_block() const {
    return static_cast<u32>(corner_.position) / kConfig.block_length;
  }

  [[nodiscard]] __forceinline__ float global_scale() const {
    if (kConfig.computes_global_scale) return global_scale_for(kConfig.recipe, real(*p_.maxima));
    return kConfig.recipe.scale_type == ScaleType::kE4M3 ? p_.global_scale_of(corner_.matrix) : 1;
  }

  __forceinline__ void find_maxima(float (&maxima)[kBlocks]) const {
#pragma unroll
    for (int i = 0; i < kShape.lines; ++i) {
      const float most =
          kConfig.rotates ? amax_of<kShape.length>([&](int j) { return value(i, j); }) : x_.amax(i);
      maxima[i % kBlocks] = i < kBlocks ? most : tile::maximum_or_nan(maxima[0], most);
    }
  }

  const QuantizeParameters& p_;
  Corner corner_;
  Patch<Wide, kShape, kConfig.x_lies_across> x_;
  float rotated_[kShape.lines][kShape.length];
};

template <QuantizeConfig kConfig, class Wide, class Stored>
__forceinline__ void quantize(const QuantizeParameters& p) {
  const i32 block = tile::block_index();
  const i32 thread = tile::thread_index();
  tile::wait_for_previous_grid();
  if (kConfig.measures() && p.pass == Pass::kClear) {
    const i64 index = i64{block} * kThreads + thread;
    if (index < p.maxima_count) p.maxima[index] = 0;
    return;
  }
  const bool measures = kConfig.measures() && p.pass == Pass::kMeasure;
  if (kConfig.computes_global_scale && !measures && block == 0 && thread == 0) {
    *static_cast<float*>(p.global_scale.data) = global_scale_for(kConfig.recipe, real(*p.maxima));
  }
  if (block >= p.tiles.count) return;

  // Going backwards first leaves in L2 the tiles that the next pass starts with.
  Quantizer<kConfig, Wide, Stored> quantizer(p, measures ? p.tiles.count - 1 - block : block);
  if (measures) return quantizer.measure();
  quantizer.encode();
  if constexpr (kConfig.swizzle != Swizzle::kNone) {
    p.clear_padding(kConfig.recipe.scale_type, kConfig.swizzle, p.tiles.per_matrix.divide(block),
                    i64{p.tiles.per_matrix.remainder(block)} * kThreads + thread,
                    i64{p.tiles.per_matrix.value} * kThreads);
  }
}

}  // namespace treadle::quantization
