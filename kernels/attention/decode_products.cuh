// A warp's two products with rows of the cache in shared memory, by mma.sync.
//
// FP8 widens to float16 in one instruction a pair, so both products then run in float16. It is read
// as 16-bit pairs, which gives a lane four neighbouring columns where mma expects two and two. Q is
// loaded in the same order, and O comes out in it.
#pragma once

#include "attention/decode_config.h"
#include "attention/values.cuh"
#include "tile/ptx/mma.cuh"
#include "tile/tile.cuh"

namespace treadle::attention {

template <DecodeConfig kConfig>
struct DecodeProducts {
  static constexpr bool kFloat8 = is_float8(kConfig.score.cache);
  static constexpr int kBlock = kConfig.key_block;
  static constexpr int kDepth = tile::round_up(kConfig.qk_size, 16);
  /// Columns in the 32 bytes of a row that one ldmatrix reads.
  static constexpr int kSpan = 16 * kConfig.per_column();
  using Element = typename ScalarType<kConfig.score.element>::Type;
  using Stored = typename ScalarType<kConfig.score.cache>::Type;
  using Operand = typename ScalarType<kFloat8 ? Scalar::kFloat16 : kConfig.score.cache>::Type;
  using Queries = tile::RegisterTile<Operand, kDepth>;
  using Scores = tile::Accumulator<kBlock>;
  using Output = tile::Accumulator<kConfig.v_size>;

  struct alignas(16) Fragment {
    u32 values[4];
  };

  static __forceinline__ Fragment fragment(const Queries& q, int step) {
    const u32* const from = &q.values[4 * step];
    return {{from[0], from[1], from[2], from[3]}};
  }

  /// Loads one of the thread's two rows, or zeros. Returns the factor that its scores then lack.
  static __forceinline__ float load_query(Queries& q, int half, const Element* row, bool real) {
    const u32* const own =
        reinterpret_cast<const u32*>(row) + tile::lane_index() % 4 * (1 + kFloat8);
#pragma unroll
    for (int i = 0; i < kDepth / 8; ++i) {
      const int at = kFloat8 ? i / 2 * 8 + i % 2 : 4 * i;
      q.values[2 * i + half] = real && 8 * i < kConfig.qk_size ? own[at] : 0;
    }
    if constexpr (tile::kSameType<Element, Operand>) {
      return 1;
    } else {
      return scale_into_float16(q, half);
    }
  }

  /// `queries(step)` gives the thread's part of columns 16 * step and on.
  template <class Source, class Tile>
  static __forceinline__ void multiply_keys(Scores& scores, Source queries, Tile keys) {
    const int lane = tile::lane_index();
    const u32 own = keys.chunk(lane % 8 + lane / 16 * 8, lane & 8);
    scores = {};
#pragma unroll
    for (int column = 0; column < kDepth; column += kSpan) {
      const Fragment q[2] = {queries(column / 16),
                             queries(tile::lesser(column + kSpan, kDepth) / 16 - 1)};
#pragma unroll
      for (int key = 0; key < kBlock; key += 16) {
        u32 k[4];
        tile::load_matrices(k, place<Tile>(own, key, column));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float* const d = &scores.values[key / 2 + i / 2 * 4];
          if constexpr (!kFloat8) {
            if (i % 2 == 0) tile::mma<Operand>(d, q[0].values, &k[i]);
          } else if (column + i % 2 * 16 < kDepth) {
            const u32 b[2] = {widen_pair(k[i]), widen_pair(k[i] >> 16)};
            tile::mma<Operand>(d, q[i % 2].values, b);
          }
        }
      }
    }
  }

  /// Gives the thread's second row what rounding will take from the weights of its first.
  static __forceinline__ void keep_remainders(Scores& weights) {
#pragma unroll
    for (int i = 0; i < weights.kCount; i += 4) {
      float* const own = &weights.values[i];
      const u32 rounded = tile::pack<Operand>(own[0], own[1]);
      own[2] = own[0] - tile::to_float(Operand{static_cast<tile::u16>(rounded)});
      own[3] = own[1] - tile::to_float(Operand{static_cast<tile::u16>(rounded >> 16)});
    }
  }

  template <class Tile>
  static __forceinline__ void multiply_values(Output& output, const Scores& weights, Tile values) {
    const u32 own = values.matrix_row(0);
    tile::RegisterTile<Operand, kBlock> p;
    tile::convert<kBlock>(p, weights);
#pragma unroll
    for (int key = 0; key < kBlock; key += 16) {
#pragma unroll
      for (int column = 0; column < kConfig.v_size; column += kSpan) {
        u32 v[4];
        tile::load_matrices_transposed(v, place<Tile>(own, key, column));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if (column + i * kSpan / 2 >= kConfig.v_size) continue;
          float* const d = &output.values[(column + i * kSpan / 2) / 2];
          if constexpr (kFloat8) {
            // Two keys of an even column, then of the odd one.
            const u32 near = tile::pick_bytes(v[2 * i], 0, 0x3120);
            const u32 far = tile::pick_bytes(v[2 * i + 1], 0, 0x3120);
            const u32 even[2] = {widen_pair(near), widen_pair(far)};
            const u32 odd[2] = {widen_pair(near >> 16), widen_pair(far >> 16)};
            tile::mma<Operand>(d, &p.values[key / 4], even);
            tile::mma<Operand>(d + 4, &p.values[key / 4], odd);
          } else {
            tile::mma<Operand>(d, &p.values[key / 4], &v[2 * i]);
          }
        }
      }
    }
  }

  /// Writes the thread's columns of one of its rows.
  static __forceinline__ void store_row(float* row, const Output& output, int half) {
    const int quad_lane = tile::lane_index() % 4;
#pragma unroll
    for (int column = 0; column < kConfig.v_size; column += kSpan / 2) {
      const float* const d = &output.values[column / 2 + 2 * half];
      if constexpr (kFloat8) {
        reinterpret_cast<tile::Floats<4>*>(row + column)[quad_lane] = {{d[0], d[4], d[1], d[5]}};
      } else if constexpr (kConfig.keeps_remainders) {
        reinterpret_cast<tile::Floats<2>*>(row + column)[quad_lane] = {{d[0] + d[2], d[1] + d[3]}};
      } else {
        reinterpret_cast<tile::Floats<2>*>(row + column)[quad_lane] = {{d[0], d[1]}};
      }
    }
  }

 private:
  template <class Tile>
  static __forceinline__ u32 place(u32 own, int key, int column) {
    return Tile::right_of(own, column / kConfig.per_column()) + key * kConfig.row_bytes();
  }

  static __forceinline__ u32 widen_pair(u32 low_bytes) {
    return tile::to_float16_pair<Stored>(static_cast<tile::u16>(low_bytes));
  }

  /// A power of two brings a bfloat16 row's largest value near the top of float16's range. Every
  /// value down to 2^-31 of it then converts exactly.
  static __forceinline__ float scale_into_float16(Queries& q, int half) {
    const auto low = [](u32 pair) { return tile::float_from_bits(pair << 16); };
    const auto high = [](u32 pair) { return tile::float_from_bits(pair & 0xffff0000); };
    float largest = 0;
#pragma unroll
    for (int i = half; i < q.kCount; i += 2) {
      largest = tile::maximum(largest, tile::absolute(low(q.values[i])));
      largest = tile::maximum(largest, tile::absolute(high(q.values[i])));
    }
    const u32 exponent = tile::clamp(tile::bits_of(tile::quad_maximum(largest)) >> 23, 15U, 254U);
    const float scale = tile::float_from_bits((127 + 141 - exponent) << 23);
#pragma unroll
    for (int i = half; i < q.kCount; i += 2) {
      q.values[i] = tile::pack<Operand>(low(q.values[i]) * scale, high(q.values[i]) * scale);
    }
    return tile::float_from_bits((exponent - 14) << 23);
  }
};

}  // namespace treadle::attention
