// dQ and dK wait until they are whole: over the channels, for the normalisation's gradient, and
// over the value heads that share them. No warp touches another's. They wait in shared memory on
// Hopper, and in the workspace on GPUs that have less.
#pragma once

#include "delta_rule/gradient_shared.cuh"

namespace treadle::delta_rule {

/// A second plane keeps what rounding takes from the first, for groups of many heads.
template <class Element, Config kConfig, int kPlanes>
struct KeySums {
  using Site = GradientSite<Element, kConfig, kPlanes>;
  using Pack = Packed<Element>;

  const Site& site;
  bool is_query;

  /// `terms` is channels by steps, and takes the rows' norms as constants.
  __forceinline__ void add(int block, Block terms) const {
    if (site.head != site.key_head * site.parameters.problem.group) {
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        terms = terms + load(block, plane).widen();
      }
    }
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      const Pack part = Pack::of(terms);
      store(block, plane, part);
      terms = terms - part.widen();
    }
  }

  __forceinline__ void write() const {
    const GradientParameters& parameters = site.parameters;
    const OwnRows rows = OwnRows::of(site.own, [&](int step) {
      return is_query ? site.chunk.query_row(step) : site.chunk.update_row(step);
    });
    Pack raw[kConfig.key_blocks()] = {};
    Block along = {};
    if (parameters.problem.normalizes) {
      const Rows<Element> inputs = rows_in(parameters.problem.inputs);
#pragma unroll
      for (int block = 0; block < kConfig.key_blocks(); ++block) {
        raw[block] = inputs.read(rows, block);
      }
#pragma unroll
      for (int block = 0; block < kConfig.key_blocks(); ++block) {
#pragma unroll
        for (int plane = 0; plane < kPlanes; ++plane) {
          along = product(raw[block], load_transposed(block, plane, Side::kRight), along);
        }
      }
      const Block norms = Block::by_row(
          site.own_part(is_query ? site.factors().query_norm : site.factors().key_norm));
      along =
          row_sums(masked(along, [](int i) { return Block::is_on_diagonal(i); })) * norms * norms;
    }
    const Rows<Element> results = rows_in(parameters.gradients);
#pragma unroll
    for (int block = 0; block < kConfig.key_blocks(); ++block) {
      results.write(rows, block, sum(block) - raw[block].widen() * along);
    }
  }

 private:
  [[nodiscard]] __forceinline__ Rows<Element> rows_in(const Tensors& tensors) const {
    return is_query ? site.q_rows(tensors) : site.k_rows(tensors);
  }

  [[nodiscard]] __forceinline__ int place(int block, int plane) const {
    const int strip = (is_query ? 0 : kChunkBlocks) + site.own;
    return (strip * kConfig.key_blocks() + block) * kPlanes + plane;
  }
  [[nodiscard]] __forceinline__ BlockAddress address(int block, int plane) const {
    return packed_address(shared_at(Site::kAt.sums), place(block, plane), site.own_lane);
  }
  /// A lane's four words lie together, as no other lane reads them.
  [[nodiscard]] __forceinline__ Run<Pack, 1>& in_workspace(int block, int plane) const {
    constexpr int kWords = key_sum_bytes(kConfig, kPlanes) / 4;
    u32* const sums = site.parameters.key_sums + i64{tile::block_index()} * kWords;
    return reinterpret_cast<Run<Pack, 1>*>(sums)[32 * place(block, plane) + site.own_lane];
  }

  __forceinline__ void store(int block, int plane, const Pack& part) const {
    if constexpr (kConfig.is_portable) {
      in_workspace(block, plane) = {part};
    } else {
      part.store(address(block, plane));
    }
  }
  [[nodiscard]] __forceinline__ Pack load(int block, int plane) const {
    if constexpr (kConfig.is_portable) return Run<Pack, 1>(in_workspace(block, plane)).values[0];
    return Pack::load(address(block, plane));
  }
  [[nodiscard]] __forceinline__ Pack load_transposed(int block, int plane,
                                                     Side side = Side::kLeft) const {
    if constexpr (kConfig.is_portable) return load(block, plane).transposed();
    return Pack::load_transposed(address(block, plane), side);
  }

  /// Steps by channels.
  [[nodiscard]] __forceinline__ Block sum(int block) const {
    Block whole = load_transposed(block, 0).widen();
    if constexpr (kPlanes == 2) whole = whole + load_transposed(block, 1).widen();
    return whole;
  }
};

}  // namespace treadle::delta_rule
