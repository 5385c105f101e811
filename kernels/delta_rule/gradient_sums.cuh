// dQ and dK wait in shared memory until they are whole: over the channels, for the normalisation's
// gradient, and over the value heads that share them. No warp touches another's.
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
        terms = terms + Pack::load(address(block, plane)).widen();
      }
    }
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      const Pack part = Pack::of(terms);
      part.store(address(block, plane));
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
          along = product(raw[block], Pack::load_transposed(address(block, plane), Side::kRight),
                          along);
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

  [[nodiscard]] __forceinline__ BlockAddress address(int block, int plane) const {
    const int strip = (is_query ? 0 : kChunkBlocks) + site.own;
    return packed_address(shared_at(Site::kAt.sums),
                          (strip * kConfig.key_blocks() + block) * kPlanes + plane, site.own_lane);
  }

  /// Steps by channels.
  [[nodiscard]] __forceinline__ Block sum(int block) const {
    Block whole = Pack::load_transposed(address(block, 0)).widen();
    if constexpr (kPlanes == 2) whole = whole + Pack::load_transposed(address(block, 1)).widen();
    return whole;
  }
};

}  // namespace treadle::delta_rule
