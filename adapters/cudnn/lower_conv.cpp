// Convolution, its gradients, and the pooling that cuDNN calls resampling.
#include "graph/arithmetic_types.h"
#include "graph/tensors.h"
#include "lowering.h"

namespace treadle::cudnn {
namespace {

Dims required_list(Lowering& lowering, const char* name) {
  const auto list = lowering.list(name);
  if (!list || list->empty()) missing(name, " is not set");
  return *list;
}

WindowOptions window_of(Lowering& lowering, bool dilates) {
  return {required_list(lowering, "stride"), dilates ? required_list(lowering, "dilation") : Dims(),
          required_list(lowering, "pre_padding"), required_list(lowering, "post_padding")};
}

void define_image(Lowering& lowering, Index index, Result result) {
  result.strides = channels_last(result.dims);
  lowering.define(index, std::move(result));
}

void lower_convolution(Lowering& lowering) {
  using Mode = fe::ConvolutionMode_t;
  const std::string operation = lowering.operation();
  const bool is_forward = operation == "conv_fprop";
  const bool is_of_data = operation == "conv_dgrad";
  const std::vector<Index> operands = {lowering.input("0"), lowering.input("1")};
  const Index result = lowering.output(is_forward ? "Y" : is_of_data ? "DX" : "DW");
  const std::int64_t mode = lowering.integer("mode").value_or(0);
  if (mode < 0 || mode > static_cast<int>(Mode::CROSS_CORRELATION)) {
    support::refuse("mode is ", mode, ", which is not a member of ConvolutionMode_t");
  }
  const ConvOptions options = {
      window_of(lowering, true), static_cast<Mode>(mode) == Mode::CONVOLUTION,
      lowering.declared_type(result), lowering.integer(kAllowTf32).value_or(1) != 0};
  const Dims dims = lowering.entry(result).dims;
  if (!is_forward && dims.empty()) {
    missing(label_of(lowering.entry(result)), " has no dims, which a gradient cannot infer");
  }
  for (const Index operand : operands) {
    if (is_forward || graph::is_real(lowering.held_type(operand))) continue;
    decline(label_of(lowering.entry(operand)), " holds integers; a gradient needs floats");
  }
  // A compute type narrower than the sums' changes nothing, as in a matmul.
  const bool widens = lowering.compute_type() == fe::DataType_t::DOUBLE &&
                      lowering.held_type(operands[1]) != DataType::kFloat64;
  const auto build = [&](Graph& graph, const std::vector<Tensor>& x) {
    const Tensor other =
        widens ? graph.pointwise(Pointwise::kIdentity, {x[1]}, {DataType::kFloat64}) : x[1];
    if (is_forward) return graph.conv(x[0], other, options);
    return is_of_data ? graph.conv_data_gradient(x[0], other, dims, options)
                      : graph.conv_weight_gradient(x[0], other, dims, options);
  };
  define_image(lowering, result, lowering.apply(operands, build));
}

PoolMode pool_mode_of(Lowering& lowering) {
  using Mode = fe::ResampleMode_t;
  using Padding = fe::PaddingMode_t;
  const std::int64_t mode = lowering.integer("mode").value_or(0);
  const std::int64_t padding = lowering.integer("padding_mode").value_or(0);
  if (mode == 0 || padding == 0) missing("the resampling mode or the padding mode is not set");
  const auto is = [&](Mode own, Padding its) {
    return mode == static_cast<int>(own) && padding == static_cast<int>(its);
  };
  if (is(Mode::MAXPOOL, Padding::NEG_INF_PAD)) return PoolMode::kMax;
  if (is(Mode::AVGPOOL_EXCLUDE_PADDING, Padding::ZERO_PAD)) return PoolMode::kAverage;
  if (is(Mode::AVGPOOL_INCLUDE_PADDING, Padding::ZERO_PAD)) return PoolMode::kAverageWithPadding;
  decline("resampling must be MAXPOOL with NEG_INF_PAD, or an average with ZERO_PAD");
}

void lower_resample(Lowering& lowering) {
  const Index x = lowering.input("0");
  if (!graph::is_float(lowering.held_type(x))) {
    decline(label_of(lowering.entry(x)), " must be HALF, BFLOAT16, FLOAT or DOUBLE to be pooled");
  }
  const PoolOptions options = {pool_mode_of(lowering), required_list(lowering, "window"),
                               window_of(lowering, false)};
  for (const auto& [role, pass] :
       {std::pair("Y", &Graph::pool), std::pair("Index", &Graph::pool_indices)}) {
    const auto result = lowering.optional_output(role);
    if (!result) continue;
    const DataType type = lowering.declared_type(*result);
    if (pass == &Graph::pool_indices && size_of(type) < 4 && element_count(options.size) > 128) {
      decline("the window has more than 128 taps, so Index must have 32 bits");
    }
    const auto build = [&, pass = pass](Graph& graph, const std::vector<Tensor>& images) {
      return (graph.*pass)(images[0], options);
    };
    define_image(lowering, *result, lowering.apply({x}, build));
  }
}

}  // namespace

Rule conv_rule(std::string_view operation) {
  const bool is_known =
      operation == "conv_fprop" || operation == "conv_dgrad" || operation == "conv_wgrad";
  return is_known ? lower_convolution : nullptr;
}

Rule resample_rule(std::string_view operation) {
  return operation == "resample" ? lower_resample : nullptr;
}

}  // namespace treadle::cudnn
