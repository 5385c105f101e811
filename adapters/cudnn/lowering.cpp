#include "lowering.h"

#include <algorithm>
#include <utility>

namespace treadle::cudnn {
namespace {

using support::refuse;

constexpr std::int64_t kLargestExactInteger = std::int64_t{1} << 53;

Rule rule_for(std::string_view operation) {
  for (const auto family : {attention_rule, block_scale_rule, conv_rule, resample_rule,
                            fusible_rule, matmul_rule, norm_rule, rope_rule}) {
    if (const Rule rule = family(operation)) return rule;
  }
  return nullptr;
}

DataType own_type(const TensorProperties& tensor) {
  using enum fe::DataType_t;
  static constexpr std::pair<fe::DataType_t, DataType> kTypes[] = {
      {FLOAT, DataType::kFloat32},
      {DOUBLE, DataType::kFloat64},
      {HALF, DataType::kFloat16},
      {BFLOAT16, DataType::kBFloat16},
      {INT8, DataType::kInt8},
      {UINT8, DataType::kUInt8},
      {INT32, DataType::kInt32},
      {INT64, DataType::kInt64},
      {BOOLEAN, DataType::kBool},
      {BYTE_BOOLEAN, DataType::kBool},
      {FP8_E4M3, DataType::kFloat8E4M3},
      {FP8_E5M2, DataType::kFloat8E5M2},
      {FP8_E8M0, DataType::kFloat8E8M0},
      {FP4_E2M1, DataType::kFloat4E2M1},
      {INT4, DataType::kInt4}};
  for (const auto& [theirs, own] : kTypes) {
    if (theirs == tensor.type) return own;
  }
  decline(label_of(tensor), " has type ", name_of(tensor.type),
          ", which Treadle does not serve here");
}

DataType computable(DataType type, const TensorProperties& tensor) {
  if (bits_in(type) < 8 || type == DataType::kFloat8E8M0) {
    decline(label_of(tensor), " has type ", name_of(tensor.type),
            ", which only block scaling takes");
  }
  return type;
}

void check_strides(const TensorProperties& tensor) {
  if (tensor.strides.size() != tensor.dims.size()) {
    refuse(label_of(tensor), " has dims ", tensor.dims, " but strides ", tensor.strides,
           "; give one stride for each dim");
  }
  element_count(tensor.dims);
}

void check_input(const TensorProperties& tensor) {
  if (tensor.is_virtual) refuse(label_of(tensor), " is virtual, but no earlier operation gives it");
  if (tensor.dims.empty() || tensor.strides.empty()) {
    missing(label_of(tensor), " needs dims and strides");
  }
  check_strides(tensor);
}

/// What Treadle's own messages call it.
std::string short_label(const TensorProperties& tensor) {
  return tensor.name + (tensor.name.empty() ? "uid " : ", uid ") + std::to_string(*tensor.uid);
}

bool is_exact_widening(DataType from, DataType to) {
  const bool is_half = from == DataType::kFloat16 || from == DataType::kBFloat16;
  return is_half && to == DataType::kFloat32;
}

}  // namespace

void require_plain(const TensorProperties& tensor) {
  if (tensor.reordering != fe::TensorReordering_t::NONE || tensor.vector_count != 1) {
    decline(label_of(tensor), " is reordered or vectorised; give it a plain layout");
  }
}

Lowered lower(Description description, const LoweringOptions& options) {
  for (const Node& node : description.nodes) {
    if (rule_for(node.operation) == nullptr)
      decline("Treadle has no kernel for the operation ", node.operation);
  }
  return Lowering(std::move(description), options).run();
}

Lowering::Lowering(Description description, const LoweringOptions& options)
    : lowered_{{}, std::move(description), {}, {}},
      options_(options),
      values_(lowered_.description.tensors.size()),
      is_used_(values_.size()),
      is_read_(values_.size()) {}

Lowered Lowering::run() && {
  const std::vector<bool> is_used = find_used_nodes();
  if (std::ranges::count(is_used, true) == 0) {
    missing("the graph has no output; call set_output(true) on a result");
  }
  for (std::size_t i = 0; i < is_used.size(); ++i) {
    if (is_used[i]) lower_node(lowered_.description.nodes[i]);
  }
  lowered_.graph.validate();
  std::ranges::sort(lowered_.ports, {}, &Port::uid);
  return std::move(lowered_);
}

std::vector<bool> Lowering::find_used_nodes() {
  const std::vector<Node>& nodes = lowered_.description.nodes;
  const auto use = [this](Index index) {
    is_used_[index] = true;
    if (const auto offsets = entry(index).ragged_offset) is_used_[*offsets] = true;
  };
  std::vector<bool> is_used(nodes.size());
  for (std::size_t i = nodes.size(); i-- > 0;) {
    for (const auto& [role, index] : nodes[i].outputs) {
      if (!entry(index).is_virtual) use(index);
      if (is_used_[index]) is_used[i] = true;
    }
    if (!is_used[i]) continue;
    for (const auto& [role, index] : nodes[i].inputs) {
      use(index);
      is_read_[index] = true;
    }
  }
  return is_used;
}

void Lowering::lower_node(const Node& node) {
  node_ = &node;
  seen_.clear();
  const auto prefixed = [&node](const Error& error) {
    const std::string name = node.name.empty() ? "" : " \"" + node.name + '"';
    return node.operation + name + ": " + error.what();
  };
  const auto decline_unseen = [this](const auto& parts) {
    for (const auto& [name, part] : parts) {
      if (!seen_.contains(&part)) decline(name, " is given, which Treadle does not serve");
    }
  };
  try {
    compute_type();
    rule_for(node.operation)(*this);
    decline_unseen(node.inputs);
    decline_unseen(node.outputs);
    decline_unseen(node.attributes);
  } catch (const Unsupported& error) {
    throw Unsupported(prefixed(error));
  } catch (const MissingAttribute& error) {
    throw MissingAttribute(prefixed(error));
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(prefixed(error));
  }
}

std::optional<Index> Lowering::optional_input(const std::string& role) {
  const auto found = node_->inputs.find(role);
  if (found == node_->inputs.end()) return std::nullopt;
  seen_.insert(&found->second);
  return found->second;
}

Index Lowering::input(const std::string& role) {
  const auto index = optional_input(role);
  if (!index) missing("the input ", role, " is not given");
  return *index;
}

std::vector<Index> Lowering::numbered_inputs() {
  std::vector indices = {input("0")};
  while (const auto index = optional_input(std::to_string(indices.size()))) {
    indices.push_back(*index);
  }
  return indices;
}

std::optional<Index> Lowering::optional_output(const std::string& role) {
  const auto found = node_->outputs.find(role);
  if (found == node_->outputs.end()) return std::nullopt;
  seen_.insert(&found->second);
  return is_used_[found->second] ? std::optional(found->second) : std::nullopt;
}

Index Lowering::output(const std::string& role) {
  const auto index = optional_output(role);
  if (!index) missing("the result ", role, " is absent or unused");
  return *index;
}

template <class Kind>
std::optional<Kind> Lowering::attribute(const std::string& name) {
  const auto found = node_->attributes.find(name);
  if (found == node_->attributes.end()) return std::nullopt;
  seen_.insert(&found->second);
  const Kind* held = std::get_if<Kind>(&found->second);
  if (held == nullptr) refuse(name, " holds the wrong kind of value");
  return *held;
}

std::optional<std::int64_t> Lowering::integer(const std::string& name) {
  return attribute<std::int64_t>(name);
}

std::optional<double> Lowering::number(const std::string& name) { return attribute<double>(name); }

std::optional<Dims> Lowering::list(const std::string& name) { return attribute<Dims>(name); }

fe::DataType_t Lowering::compute_type() {
  const auto own = integer("compute_data_type");
  return own ? checked_type(*own) : lowered_.description.compute_type;
}

DataType Lowering::declared_type(Index index) {
  return computable(stored_type(index), entry(index));
}

DataType Lowering::stored_type(Index index) {
  TensorEntry& tensor = entry(index);
  const Description& description = lowered_.description;
  if (tensor.type == fe::DataType_t::NOT_SET) {
    tensor.type = tensor.is_virtual ? description.intermediate_type : description.io_type;
  }
  if (tensor.type == fe::DataType_t::NOT_SET) {
    missing(label_of(tensor), " has no data type; set it, or the graph's ",
            tensor.is_virtual ? "intermediate_data_type" : "io_data_type");
  }
  return own_type(tensor);
}

DataType Lowering::held_type(Index index) { return value(index).type; }

const Lowering::Value& Lowering::stored_value(Index index) {
  if (!values_[index]) values_[index] = declare(index);
  return *values_[index];
}

const Lowering::Value& Lowering::value(Index index) {
  const Value& stored = stored_value(index);
  computable(stored.type, entry(index));
  return stored;
}

/// cuDNN's norm kernels take BOOLEAN as bits, and its pointwise ones as bytes.
bool Lowering::is_bit_mask(const TensorEntry& tensor) const {
  const auto is_norm = [](const Node& node) {
    return node.operation.find("norm") != std::string::npos;
  };
  return tensor.type == fe::DataType_t::BOOLEAN &&
         std::ranges::any_of(lowered_.description.nodes, is_norm);
}

Lowering::Value Lowering::declare(Index index) {
  const TensorEntry& tensor = entry(index);
  check_input(tensor);
  require_plain(tensor);
  const DataType type = stored_type(index);
  if (tensor.value || (tensor.is_pass_by_value && element_count(tensor.dims) == 1)) {
    return declare_scalar(index);
  }
  if (tensor.is_pass_by_value && options_.device.kind != Device::Kind::kCpu) {
    decline(label_of(tensor), " is passed by value with dims ", tensor.dims,
            "; only a scalar can be, so move it to the GPU");
  }
  const bool is_packed = is_bit_mask(tensor);
  TensorSpec spec = {type, tensor.dims, tensor.strides, ragged_of(index, {}), short_label(tensor)};
  if (is_packed) spec = {DataType::kUInt8, {packed_bytes(tensor)}, {}, spec.ragged, spec.name};
  const Tensor bound = graph().input(std::move(spec));
  add_port(index, bound);
  return {is_packed ? unpack_bits(graph(), bound, tensor) : bound, type};
}

Lowering::Value Lowering::declare_scalar(Index index) {
  const TensorEntry& tensor = entry(index);
  const DataType type = declared_type(index);
  if (tensor.value) return {graph().constant(read_number(index), type), type, true};
  const Tensor scalar = graph().host_scalar(type, short_label(tensor));
  add_port(index, scalar, true);
  return {scalar, type, true};
}

std::optional<Ragged> Lowering::ragged_of(Index index, std::optional<std::int64_t> total_rows) {
  const auto offsets = read(entry(index).ragged_offset);
  if (!offsets) return std::nullopt;
  return Ragged{*offsets, entry(index).ragged_multiplier, total_rows};
}

void Lowering::add_port(Index index, Tensor tensor, bool is_on_host) {
  lowered_.ports.push_back({*entry(index).uid, tensor, is_on_host});
}

Tensor Lowering::with_dims(Index index, const Value& value) {
  if (value.depends_on_scores) {
    decline(label_of(entry(index)),
            " is part of a score_mod, which may hold only pointwise operations");
  }
  return value.is_scalar ? graph().reshape(cast(value.tensor, value.type), entry(index).dims)
                         : value.tensor;
}

Tensor Lowering::read(Index index) { return with_dims(index, value(index)); }

Tensor Lowering::read_stored(Index index) { return with_dims(index, stored_value(index)); }

Tensor Lowering::read_as(Index index, TensorSpec spec) {
  const TensorEntry& tensor = entry(index);
  check_input(tensor);
  if (tensor.is_pass_by_value || tensor.ragged_offset || tensor.vector_count != 1) {
    decline(label_of(tensor),
            " is passed by value, ragged or vectorised, which it may not be here");
  }
  if (!redescribed_.contains(index) && !values_[index]) {
    spec.name = short_label(tensor);
    redescribed_[index] = {graph().input(spec), spec};
    add_port(index, redescribed_[index].first);
  }
  const auto& [bound, earlier] = redescribed_[index];
  if (!earlier || earlier->dims != spec.dims || earlier->strides != spec.strides) {
    decline(label_of(tensor), " is used in two ways; declare a tensor for each");
  }
  return bound;
}

std::optional<Tensor> Lowering::read(std::optional<Index> index) {
  return index ? std::optional(read(*index)) : std::nullopt;
}

double Lowering::read_number(Index index) {
  const TensorEntry& tensor = entry(index);
  if (element_count(tensor.dims) != 1) {
    refuse(label_of(tensor), " has dims ", tensor.dims, "; it must have one element");
  }
  if (tensor.value) {
    const auto* whole = std::get_if<std::int64_t>(&*tensor.value);
    if (whole == nullptr) return std::get<double>(*tensor.value);
    if (*whole > kLargestExactInteger || *whole < -kLargestExactInteger) {
      decline(label_of(tensor), " holds ", *whole, "; bind an integer beyond 2^53 at execution");
    }
    return static_cast<double>(*whole);
  }
  const DataType type = declared_type(index);
  if (tensor.is_virtual || !tensor.is_pass_by_value ||
      (type != DataType::kFloat32 && type != DataType::kFloat64)) {
    decline(label_of(tensor), " must be a FLOAT or a DOUBLE that is passed by value");
  }
  const std::size_t place = lowered_.host_numbers.size();
  lowered_.host_numbers.push_back({*tensor.uid, type});
  return place < options_.host_numbers.size() ? options_.host_numbers[place] : 1;
}

TensorSpec Lowering::infer(const std::vector<Index>& arguments, const Builder& build) {
  Graph scratch;
  std::vector<Tensor> inputs;
  for (const Index index : arguments) {
    const DataType type = held_type(index);
    const TensorEntry& tensor = entry(index);
    inputs.push_back(scratch.input({type, tensor.dims, tensor.strides, {}, tensor.name}));
  }
  const Tensor result = build(scratch, inputs);
  scratch.output(result);
  scratch.validate();
  return scratch.spec(result);
}

Result Lowering::apply(const std::vector<Index>& arguments, const Builder& build) {
  std::vector<Tensor> inputs;
  inputs.reserve(arguments.size());
  for (const Index index : arguments) inputs.push_back(read(index));
  TensorSpec spec = infer(arguments, build);
  return {build(graph(), inputs), spec.type, std::move(spec.dims), std::move(spec.strides)};
}

void Lowering::define(const std::string& role, Result result) {
  if (const auto index = optional_output(role)) define(*index, std::move(result));
}

TensorEntry& Lowering::complete(Index index, const Dims& dims, Dims default_strides) {
  TensorEntry& tensor = entry(index);
  if (values_[index] || redescribed_.contains(index)) {
    refuse(label_of(tensor), " is a result, but was used or given before");
  }
  if (tensor.dims.empty()) tensor.dims = dims;
  if (tensor.dims != dims) {
    refuse(label_of(tensor), " was given dims ", tensor.dims, ", but comes out as ", dims);
  }
  if (tensor.strides.empty()) tensor.strides = std::move(default_strides);
  check_strides(tensor);
  return tensor;
}

void Lowering::store_as(Index index, Tensor tensor, Dims strides) {
  const TensorEntry& stored = entry(index);
  if (stored.ragged_offset || stored.vector_count != 1) {
    decline(label_of(stored), " is ragged or vectorised, which it may not be here");
  }
  graph().output(tensor, {std::move(strides), {}, short_label(stored)});
  add_port(index, tensor);
  redescribed_[index] = {tensor, std::nullopt};
}

void Lowering::hold(Index index, Tensor tensor) { values_[index] = {tensor, stored_type(index)}; }

void Lowering::define(Index index, Result result) {
  const TensorEntry& tensor = complete(index, result.dims, std::move(result.strides));
  require_plain(tensor);
  const DataType type = declared_type(index);
  if (type != result.type && !(tensor.is_virtual && is_exact_widening(result.type, type))) {
    if (tensor.ragged_offset && !tensor.is_virtual) {
      decline(label_of(tensor), " is ragged, so it must have the type ", name_of(result.type));
    }
    result.tensor = cast(result.tensor, type);
    result.type = type;
  }
  if (!tensor.is_virtual) {
    OutputLayout layout = {tensor.strides, ragged_of(index, result.total_rows),
                           short_label(tensor)};
    Tensor stored = result.tensor;
    if (is_bit_mask(tensor)) {
      stored = pack_bits(graph(), stored, tensor);
      layout.strides.clear();
    }
    graph().output(stored, std::move(layout));
    add_port(index, stored);
  }
  values_[index] = {result.tensor, result.type};
}

void Lowering::define_score(Index index, Tensor tensor, DataType type) {
  if (values_[index]) refuse(label_of(entry(index)), " is a result, but was used or given before");
  if (!entry(index).is_virtual)
    decline(label_of(entry(index)), " is part of a score_mod, so it must stay virtual");
  values_[index] = {.tensor = tensor, .type = type, .depends_on_scores = true};
}

Tensor Lowering::cast(Tensor tensor, DataType type) {
  return graph().pointwise(Pointwise::kIdentity, {tensor}, {.type = type});
}

}  // namespace treadle::cudnn
