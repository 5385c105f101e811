#include "engines/delta_rule/chunked_kernels.h"

#include <array>
#include <string>

#include "engines/kernel_text.h"
#include "support/text.h"

namespace treadle::engines::chunked {
namespace {

using delta_rule::Config;
using delta_rule::Type;
using support::concat;

struct Instance {
  /// Of the header and of its function.
  std::string name;
  std::string parameter_type;
  std::string template_arguments;
  int threads;
  int blocks_on_sm;
  int shared_bytes;
};

runtime::KernelRequest request_for(const Variant& variant, const Instance& kernel) {
  const KernelText text = {
      .entry = "treadle_delta_rule_" + kernel.name,
      .header = concat("delta_rule/", kernel.name, ".cuh"),
      .name_space = "treadle::delta_rule",
      .parameter_type = kernel.parameter_type,
      .launch_bounds = concat(kernel.threads, ", ", kernel.blocks_on_sm),
      .body = concat(kernel.name, "<", kernel.template_arguments, ">(parameters);")};
  return {
      variant.config.is_portable ? portable_source(text, variant.capability) : sm90_source(text),
      kernel.shared_bytes};
}

std::string text_of(Type type) {
  constexpr std::array kNames = {"Type::kFloat32", "Type::kBFloat16", "Type::kFloat16"};
  return kNames.at(static_cast<int>(type));
}

std::string text_of(const Config& config) {
  return "Config" + FieldList()
                        .add("key_size", config.key_size)
                        .add("value_size", config.value_size)
                        .add("channel_decay", config.channel_decay)
                        .add("channel_erase", config.channel_erase)
                        .add("channel_write", config.channel_write)
                        .add("decay_type", text_of(config.decay_type))
                        .add("erase_type", text_of(config.erase_type))
                        .add("write_type", text_of(config.write_type))
                        .add("is_portable", config.is_portable)
                        .add("leaves_residuals", config.leaves_residuals)
                        .text();
}

std::string text_of(const Variant& variant) {
  return concat("treadle::tile::", variant.element == DataType::kBFloat16 ? "BFloat16" : "Float16",
                ", ", text_of(variant.config));
}

// These drop what a kernel ignores, so that more problems share it.
Variant without_values(Variant variant) {
  if (!variant.config.channel_write) variant.config.value_size = 0;
  variant.config.leaves_residuals = false;
  return variant;
}
Variant without_gates(const Variant& variant) {
  const Config& config = variant.config;
  return {variant.element,
          {.key_size = config.key_size,
           .value_size = config.value_size,
           .channel_decay = config.channel_decay,
           .channel_write = config.channel_write}};
}

}  // namespace

Type type_of(const graph::Operand& tensor) {
  if (tensor.type == DataType::kFloat32) return Type::kFloat32;
  return tensor.type == DataType::kBFloat16 ? Type::kBFloat16 : Type::kFloat16;
}

Variant variant_of(const graph::DeltaRule& problem) {
  Config config = {.key_size = problem.key_size(), .value_size = problem.value_size()};
  const auto describe = [](const graph::Operand& gate, bool& is_per_channel, Type& type) {
    is_per_channel = gate.dims[3] > 1;
    if (is_per_channel) type = type_of(gate);
  };
  describe(problem.beta, config.channel_erase, config.erase_type);
  if (problem.decay) describe(*problem.decay, config.channel_decay, config.decay_type);
  if (problem.write) describe(*problem.write, config.channel_write, config.write_type);
  return {problem.q.type, config};
}

Variant portable(Variant variant, int capability, int shared_bytes) {
  variant.capability = capability;
  variant.config.is_portable = true;
  variant.config.leaves_residuals = gradient_layout(variant.config, 1).bytes > shared_bytes;
  return variant;
}

runtime::KernelRequest prepare_kernel(const Variant& variant) {
  return request_for(variant, {.name = "prepare",
                               .parameter_type = "PrepareParameters",
                               .template_arguments = text_of(without_values(variant)),
                               .threads = delta_rule::kChunkThreads,
                               .blocks_on_sm = variant.config.channel_decay ? 3 : 4,
                               .shared_bytes = prepare_layout(variant.config).bytes});
}

runtime::KernelRequest scan_kernel(const Variant& variant, delta_rule::Scan scan) {
  constexpr std::array kNames = {"kOutputs", "kSaves", "kReverseSaves", "kState", "kReverseState"};
  const std::string arguments =
      concat(text_of(without_gates(variant)), ", Scan::", kNames.at(static_cast<int>(scan)));
  if (variant.config.is_portable) {
    return request_for(variant, {.name = "portable_scan",
                                 .parameter_type = "PortableScanParameters",
                                 .template_arguments = arguments,
                                 .threads = 128 * delta_rule::kScanConsumers,
                                 .blocks_on_sm = 1,
                                 .shared_bytes = slot_layout(variant.config).bytes()});
  }
  return request_for(variant, {.name = "scan",
                               .parameter_type = "ScanParameters",
                               .template_arguments = arguments,
                               .threads = delta_rule::kScanThreads,
                               .blocks_on_sm = 1,
                               .shared_bytes = scan_layout(variant.config, scan).bytes()});
}

runtime::KernelRequest compose_kernel(const Variant& variant) {
  const Config sizes = {.key_size = variant.config.key_size,
                        .value_size = variant.config.value_size};
  return request_for(variant, {.name = "compose",
                               .parameter_type = "ComposeParameters",
                               .template_arguments = text_of(sizes),
                               .threads = sizes.key_size,
                               .blocks_on_sm = 2,
                               .shared_bytes = compose_shared_bytes(sizes)});
}

runtime::KernelRequest gradient_kernel(const Variant& variant, int group) {
  if (streams_gradients(variant.config)) {
    return request_for(variant, {.name = "gradient_stream",
                                 .parameter_type = "GradientParameters",
                                 .template_arguments = text_of(variant),
                                 .threads = delta_rule::kStreamThreads,
                                 .blocks_on_sm = 1,
                                 .shared_bytes = delta_rule::stream_layout().bytes});
  }
  const int planes = delta_rule::planes_for(group);
  return request_for(variant, {.name = "gradients",
                               .parameter_type = "GradientParameters",
                               .template_arguments = concat(text_of(variant), ", ", planes),
                               .threads = delta_rule::kChunkThreads,
                               .blocks_on_sm = 2,
                               .shared_bytes = gradient_layout(variant.config, planes).bytes});
}

runtime::KernelRequest gate_sum_kernel(const Variant& variant) {
  return request_for(variant, {.name = "gate_sums",
                               .parameter_type = "GradientParameters",
                               .template_arguments = std::to_string(variant.config.gate_sums()),
                               .threads = delta_rule::kGateSumThreads,
                               .blocks_on_sm = 1,
                               .shared_bytes = 4 * delta_rule::kGateSumThreads});
}

}  // namespace treadle::engines::chunked
