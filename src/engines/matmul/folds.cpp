#include "engines/matmul/folds.h"

#include <utility>

#include "tile/scalars.h"

namespace treadle::engines {

using codegen::Fold;

std::optional<codegen::Region> peel_folds(graph::MatmulProblem& problem, MatmulStages& stages,
                                          Strip strip) {
  codegen::Region& epilogue = problem.epilogue;
  if (epilogue.reduced.empty()) return std::nullopt;
  codegen::Region join = {epilogue.dims, epilogue.reduced, {}, {}, {}};
  // The experts share the rows.
  if (problem.groups_rows()) join.dims[0] = 1;
  double strips_per_value = 1;
  for (const auto& [axis, size] : {std::pair(-2, strip.rows), std::pair(-1, strip.columns)}) {
    std::int64_t& count = join.dims.end()[axis];
    if (!join.reduced.end()[axis]) continue;
    const auto values = static_cast<double>(std::exchange(count, tile::ceil_div(count, size)));
    strips_per_value *= static_cast<double>(count) / values;
  }
  std::vector<std::int64_t> strides(join.dims.size());
  std::int64_t elements = 1;
  for (std::size_t axis = strides.size(); axis-- > 0; elements *= join.dims[axis]) {
    strides[axis] = join.dims[axis] == 1 ? 0 : elements;
  }

  const bool folds = strip.rows * strip.columns > 1;
  for (codegen::Access& output : epilogue.outputs) {
    if (output.fold == Fold::kNone) continue;
    const codegen::Access totals = {stages.temporary(DataType::kFloat32, join.dims, strides)};
    codegen::Value total = join.expression.input(static_cast<int>(join.inputs.size()), totals.type);
    if (output.fold == Fold::kMean) total = total * strips_per_value;
    join.expression.add_result(total);
    join.inputs.push_back(totals);
    join.outputs.push_back(output);
    join.outputs.back().dims = join.dims;

    const Fold fold = std::exchange(output, totals).fold;
    output.dims = epilogue.dims;
    output.fold = folds ? fold : Fold::kNone;
  }
  if (!folds) epilogue.reduced.clear();
  return join;
}

}  // namespace treadle::engines
