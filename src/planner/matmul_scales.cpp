#include "planner/matmul_scales.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "graph/storage_types.h"

namespace treadle::planner {
namespace {

using codegen::Access;
using codegen::Region;
using codegen::Value;
using graph::BlockScales;
using graph::MatmulProblem;
using graph::Operand;
using std::int64_t;

/// For each axis of `view`, that of `tensor` which it is, or -1 if nothing moves along it. Nothing
/// unless the view is the whole tensor.
std::optional<std::vector<int>> axes_of(const Operand& view, const Operand& tensor) {
  std::vector<int> axes(view.dims.size(), -1);
  for (int own = 0; own < std::ssize(tensor.dims); ++own) {
    if (tensor.dims[own] == 1) continue;
    std::size_t axis = 0;
    while (axis < axes.size() &&
           (view.dims[axis] != tensor.dims[own] || view.strides[axis] != tensor.strides[own])) {
      ++axis;
    }
    if (axis == axes.size() || tensor.dims[own] == 0) return std::nullopt;
    axes[axis] = own;
  }
  return axes;
}

/// An operand of the tensor's rank, along the axes of a view. Along others it repeats.
Operand along(const Operand& operand, const std::vector<int>& axes, std::vector<int64_t> dims) {
  Operand moved = {operand.id, operand.type, std::move(dims), std::vector<int64_t>(axes.size())};
  for (std::size_t axis = 0; axis < axes.size(); ++axis) {
    if (axes[axis] < 0) continue;
    moved.strides[axis] = operand.strides[axes[axis]];
    if (axis + 2 >= axes.size()) moved.dims[axis] = operand.dims[axes[axis]];
  }
  return moved;
}

/// The tensor along the axes of a view, if its matrices stay matrices.
std::optional<graph::Quantized> viewed(const graph::Quantized& tensor, const Operand& wide,
                                       const Operand& view) {
  std::optional<std::vector<int>> axes = axes_of(view, wide);
  if (!axes) return std::nullopt;
  const int last = static_cast<int>(wide.dims.size()) - 1;
  if (std::any_of(axes->begin(), axes->end() - 2, [last](int own) { return own >= last - 1; })) {
    return std::nullopt;
  }
  int& rows = axes->end()[-2];
  int& columns = axes->back();
  const bool is_transposed = rows == last || columns == last - 1;
  if (rows < 0) rows = is_transposed ? last : last - 1;
  if (columns < 0) columns = is_transposed ? last - 1 : last;
  if (std::min(rows, columns) != last - 1 || std::max(rows, columns) != last) return std::nullopt;

  graph::Quantized result = tensor;
  result.values = along(tensor.values, *axes, view.dims);
  result.scales = along(tensor.scales, *axes, view.dims);
  if (tensor.global_scale) result.global_scale = along(*tensor.global_scale, *axes, view.dims);
  if (is_transposed) std::swap(result.block.rows, result.block.columns);
  return result;
}

void transpose(Operand& operand) {
  std::swap(operand.dims.back(), operand.dims.end()[-2]);
  std::swap(operand.strides.back(), operand.strides.end()[-2]);
}

/// Multiplies the sums of each view by its factors, and gives them a new type.
void scale_sums(MatmulProblem& problem, const std::vector<std::vector<Access>>& factors,
                DataType type) {
  Region& epilogue = problem.epilogue;
  codegen::Expression expression;
  std::vector<Value> arguments;
  const std::size_t own = epilogue.inputs.size();
  for (std::size_t i = 0; i < own; ++i) {
    const DataType old = epilogue.inputs[i].type;
    if (i < factors.size()) epilogue.inputs[i].type = type;
    Value value = convert(expression.input(static_cast<int>(i), epilogue.inputs[i].type), old);
    for (std::size_t next = 0; i < factors.size() && next < factors[i].size(); ++next) {
      const Access& factor = factors[i][next];
      auto found =
          std::find_if(epilogue.inputs.begin() + own, epilogue.inputs.end(), [&](auto& one) {
            return one.id == factor.id && one.offset == factor.offset &&
                   one.strides == factor.strides;
          });
      if (found == epilogue.inputs.end()) found = epilogue.inputs.insert(found, factor);
      value =
          value * expression.input(static_cast<int>(found - epilogue.inputs.begin()), factor.type);
    }
    arguments.push_back(value);
  }
  for (const Value result : expression.apply(epilogue.expression, arguments)) {
    expression.add_result(result);
  }
  epilogue.expression = std::move(expression);
}

class ScaleAbsorber {
 public:
  ScaleAbsorber(MatmulProblem& problem, Neighbours& neighbours)
      : problem_(problem),
        neighbours_(neighbours),
        factors_(problem.products()),
        room_(codegen::kMostInputs - std::ssize(problem.epilogue.inputs)) {}

  void absorb_a() {
    const auto& groups = problem_.groups;
    Operand whole = problem_.a;
    if (groups && groups->gather_a) whole.dims.end()[-2] = groups->gather_a->rows;
    const auto tensor = take(whole, false);
    if (!tensor) return;
    problem_.a = {tensor->values.id, tensor->values.type, problem_.a.dims, tensor->values.strides};
    const BlockScales scales = {tensor->scales, tensor->block.rows, tensor->block.columns,
                                tensor->is_swizzled};
    // The epilogue's rows are then not those of the scales.
    const bool are_moved = groups && (groups->gather_a || groups->scatter);
    if (!is_factor(scales, problem_.a.type) || (are_moved && scales.scales.dims.end()[-2] > 1)) {
      problem_.a_scales = scales;
      return;
    }
    for (std::vector<Access>& factors : factors_) factors.push_back(factor_of(scales.scales));
    --room_;
  }

  void absorb_b(const Operand& whole) {
    const auto tensor = take(whole, true);
    if (!tensor) return;
    BlockScales scales = {tensor->scales, tensor->block.columns, tensor->block.rows,
                          tensor->is_swizzled};
    transpose(scales.scales);
    const int64_t pitch = std::max<int64_t>(whole.strides.back(), 1);
    scales.line_step = std::max<int64_t>(problem_.b.strides.back() / pitch, 1);
    scales.first_lines = problem_.b_offsets;
    for (int view = 0; view < problem_.products(); ++view) {
      scales.first_lines[view] /= pitch;
      problem_.b_offsets[view] = scales.first_lines[view] * tensor->values.strides.back();
    }
    problem_.b = {tensor->values.id, tensor->values.type, problem_.b.dims, tensor->values.strides};
    problem_.b.strides.back() *= scales.line_step;
    if (!is_factor(scales, problem_.b.type)) {
      problem_.b_scales = scales;
      return;
    }
    for (int view = 0; view < problem_.products(); ++view) {
      Access& factor = factors_[view].emplace_back(factor_of(tensor->scales));
      factor.offset = scales.first_lines[view] * factor.strides.back();
      factor.strides.back() *= scales.line_step;
    }
  }

  void finish() {
    if (factors_[0].empty()) return;
    const bool has_scales = problem_.a_scales || problem_.b_scales;
    scale_sums(
        problem_, factors_,
        has_scales ? problem_.sum_type() : graph::sum_type_of(problem_.a.type, problem_.b.type));
  }

 private:
  /// Takes the step that makes the operand, and puts its global scale among the factors.
  std::optional<graph::Quantized> take(const Operand& operand, bool is_b) {
    const Step* step = neighbours_.sole_writer_for(operand);
    const auto* node =
        step != nullptr ? std::get_if<graph::DequantizeProblem>(&step->problem) : nullptr;
    if (node == nullptr || bits_in(node->from.values.type) > 8) return std::nullopt;
    auto tensor = viewed(node->from, node->result, operand);
    if (!tensor || (tensor->global_scale && room_ == 0) ||
        (tensor->is_swizzled && tensor->scales.strides.end()[is_b ? -2 : -1] != 1)) {
      return std::nullopt;
    }
    neighbours_.take(step);
    if (tensor->global_scale) {
      for (std::vector<Access>& factors : factors_)
        factors.push_back(factor_of(*tensor->global_scale));
      --room_;
    }
    return tensor;
  }

  [[nodiscard]] bool is_factor(const BlockScales& scales, DataType values) const {
    const Operand& operand = scales.scales;
    return operand.dims.back() == 1 && (scales.block_lines == 1 || operand.dims.end()[-2] == 1) &&
           !graph::is_storage_type(operand.type) && !graph::is_storage_type(values) &&
           room_ >= std::ssize(scales.first_lines);
  }

  [[nodiscard]] Access factor_of(const Operand& operand) const {
    return {{operand.id, operand.type, problem_.epilogue.dims, operand.strides}};
  }

  MatmulProblem& problem_;
  Neighbours& neighbours_;
  /// By view.
  std::vector<std::vector<Access>> factors_;
  /// For more inputs in the epilogue.
  int64_t room_;
};

/// An operand with the problem's batch dims. So many rows of the product belong to each of its own.
template <class Part>
struct Foldable {
  Part* operand;
  /// 0 if it has no rows of the product.
  int64_t rows_each;
};

template <class Problem>
auto foldables_of(Problem& problem) {
  std::vector<Foldable<std::remove_reference_t<decltype((problem.a))>>> all;
  if (problem.a_scales) all.push_back({&problem.a_scales->scales, problem.a_scales->block_lines});
  if (problem.b_scales) all.push_back({&problem.b_scales->scales, 0});
  if (problem.quantized) {
    auto& to = problem.quantized->to;
    all.insert(all.end(), {{&to.values, 1}, {&to.scales, 1}});
    if (to.global_scale) all.push_back({&*to.global_scale, 0});
  }
  return all;
}

}  // namespace

void absorb_scales(MatmulProblem& problem, const Operand& whole_b, Neighbours& neighbours) {
  if (!problem.has_sums() || (problem.groups && problem.groups->along_depth)) return;
  ScaleAbsorber absorber(problem, neighbours);
  absorber.absorb_a();
  absorber.absorb_b(whole_b);
  absorber.finish();
}

void absorb_quantization(MatmulProblem& problem, Neighbours& neighbours) {
  Region& epilogue = problem.epilogue;
  for (int slot = 0; problem.has_sums() && slot < std::ssize(epilogue.outputs); ++slot) {
    const Access output = epilogue.outputs[slot];
    const Step* step = neighbours.first_reader_of<graph::QuantizeProblem>(output.id);
    if (step == nullptr || output.fold != codegen::Fold::kNone || output.offset != 0) continue;
    const auto& node = std::get<graph::QuantizeProblem>(step->problem);
    const auto writes_part = [&](const Access& other) { return other.id == output.id; };
    if (node.x.id != output.id || node.hadamard_signs || node.computes_global_scale ||
        std::ranges::count_if(epilogue.outputs, writes_part) > 1) {
      continue;
    }
    const auto to = viewed(node.to, node.x, output);
    const auto is_length = [&to](int64_t length) { return to->block.columns == length; };
    const bool is_kept = neighbours.is_used_beyond_step(output.id, step);
    if (!to || to->block.rows != 1 || !std::ranges::any_of(std::array{16, 32, 128}, is_length) ||
        (to->is_swizzled && to->scales.strides.back() != 1) ||
        (is_kept && std::ssize(epilogue.outputs) == codegen::kMostOutputs)) {
      continue;
    }
    problem.quantized = {slot, *to, node.rule, node.amax_floor};
    neighbours.take(step);
    if (is_kept) {
      epilogue.outputs.push_back(output);
      epilogue.expression.add_result({&epilogue.expression, epilogue.expression.results()[slot]});
    }
    epilogue.outputs[slot].id = graph::kUnstored;
    return;
  }
}

bool can_fold_scales(const MatmulProblem& problem) {
  const int axis = problem.batch_rank() - 1;
  return problem.a.dims[axis] == 1 || std::ranges::all_of(foldables_of(problem), [&](auto one) {
           const auto& [id, type, dims, strides] = *one.operand;
           if (one.rows_each == 0) return strides[axis] == 0;
           return dims[axis + 1] * one.rows_each == problem.rows() &&
                  (dims[axis + 1] == 1 || strides[axis] == dims[axis + 1] * strides[axis + 1]);
         });
}

void fold_scales(MatmulProblem& problem) {
  const int axis = problem.batch_rank() - 1;
  for (const auto [operand, rows_each] : foldables_of(problem)) {
    auto& [id, type, dims, strides] = *operand;
    if (rows_each > 0 && dims[axis + 1] == 1) strides[axis + 1] = strides[axis];
    if (rows_each > 0) dims[axis + 1] *= dims[axis];
    dims.erase(dims.begin() + axis);
    strides.erase(strides.begin() + axis);
  }
}

}  // namespace treadle::planner
