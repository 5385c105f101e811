// Combines partial attention results. Each thread works out its own head's weights, which costs
// less than sharing them would.
#pragma once

#include "rowwise/merge.h"
#include "rowwise/units.cuh"

namespace treadle::rowwise {

/// Elements has the type of each part's output.
template <class Result, class... Elements>
struct Merge {
  static constexpr int kParts = sizeof...(Elements);

  __forceinline__ static float minus_infinity() { return tile::float_from_bits(0xff800000); }

  __forceinline__ static float& lse_of(const Part& part, PartRow row, i32 head) {
    return static_cast<float*>(part.lse.data)[row.lse + head * part.lse.layout.head_stride];
  }

  template <class Element, int kWidth>
  __forceinline__ static void add(Values<kWidth>& sum, const Part& part, PartRow row, i32 head,
                                  i32 column, float lse, float weight) {
    // The load does not wait for the LSE, though an empty part's values are then thrown away.
    Columns<Element, kWidth> given = {};
    if (row.inside()) {
      given = load<Element, kWidth>(part.output.data,
                                    row.output + column_offset<kWidth>(part.output, head, column));
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float value = lse == minus_infinity() ? 0 : given.value(i);
      sum.at[i] = tile::multiply_add(weight, value, sum.at[i]);
    }
  }

  template <int kWidth>
  __forceinline__ static void merge_unit(const MergeParameters& parameters,
                                         const PartRow (&rows)[kParts], PartRow to, i32 head,
                                         i32 column) {
    constexpr float kLog2E = 1.4426950408889634F;
    constexpr float kLn2 = 0.6931471805599453F;
    float lses[kParts];
    float most = tile::float_from_bits(0xff7fffff);  // The lowest finite float.
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      lses[i] = rows[i].inside() ? lse_of(parameters.parts[i], rows[i], head) : minus_infinity();
      if (lses[i] == -minus_infinity()) lses[i] = minus_infinity();
      most = tile::maximum(most, lses[i]);
    }
    float weights[kParts];
    float total = 0;
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      weights[i] = tile::fast_exp2((lses[i] - most) * kLog2E);
      total += weights[i];
    }
    const float share = total == 0 ? 0 : tile::fast_reciprocal(total);

    Values<kWidth> sum = {};
    int i = 0;
    ((add<Elements>(sum, parameters.parts[i], rows[i], head, column, lses[i], weights[i] * share),
      ++i),
     ...);
    const Part& result = parameters.result;
    store<Result>(result.output.data,
                  to.output + column_offset<kWidth>(result.output, head, column), sum);
    if (column == 0 && result.lse.data != nullptr) {
      lse_of(result, to, head) = most + tile::fast_log2(total) * kLn2;
    }
  }

  __forceinline__ static void run(const MergeParameters& parameters) {
    const Slabs& slabs = parameters.slabs;
    for_each_task(slabs.count, [&](i64 task) {
      const i64 number = task / slabs.per_row;
      const Row row = parameters.numbers.find(parameters.parts[0].output.layout, number);
      if (row.index < 0) return;
      const PartRow to = parameters.result.locate(row);
      if (!to.inside()) return;
      PartRow rows[kParts];
#pragma unroll
      for (int i = 0; i < kParts; ++i) rows[i] = parameters.parts[i].locate(row);
      const auto slab = static_cast<i32>(task - number * slabs.per_row);
      for_each_unit(slabs, slab, [&](i32 head, i32 unit) {
        if (parameters.vectors) {
          merge_unit<kVectorColumns>(parameters, rows, to, head, unit * kVectorColumns);
        } else {
          merge_unit<1>(parameters, rows, to, head, unit);
        }
      });
    });
  }
};

}  // namespace treadle::rowwise
