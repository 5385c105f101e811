#include "plans.h"

#include <algorithm>
#include <array>

namespace treadle::cudnn {
namespace {

/// By id. Callers store the ids, so new engines go at the end. The empty name lets each step
/// choose.
constexpr auto kEngineNames =
    std::to_array<std::string_view>({"", "cpu", "sm90", "sm90_decode", "cuda", "sm80", "narrow",
                                     "converted", "sm90_fp8", "sm90_wide", "depthwise"});

template <class Note>
bool has_note(const std::vector<Note>& notes, Note note) {
  return std::ranges::find(notes, note) != notes.end();
}

template <class Note>
bool passes(const std::vector<Note>& notes, const std::vector<Note>& with,
            const std::vector<Note>& without) {
  const auto is_there = [&notes](Note note) { return has_note(notes, note); };
  return std::ranges::all_of(with, is_there) && std::ranges::none_of(without, is_there);
}

bool is_product(const Node& node) {
  return matmul_rule(node.operation) != nullptr || conv_rule(node.operation) != nullptr;
}

/// Whether it is a product that, without TF32, has no use for tensor cores.
bool multiplies_floats(const Description& description, const Node& node) {
  if (!is_product(node)) return false;
  const auto is_float = [&](const auto& input) {
    const auto dequantizes_to_it = [&input](const Node& other) {
      return other.operation == "block_scale_dequantize" &&
             std::ranges::count(other.outputs, input.second,
                                &decltype(other.outputs)::value_type::second) > 0;
    };
    const fe::DataType_t type = description.tensors[input.second].type;
    return (type == fe::DataType_t::FLOAT || type == fe::DataType_t::COMPLEX_FP32) &&
           std::ranges::none_of(description.nodes, dequantizes_to_it);
  };
  return std::ranges::any_of(node.inputs, is_float);
}

bool uses_tf32(const Description& description, const Node& node) {
  if (!multiplies_floats(description, node)) return false;
  const auto setting = node.attributes.find(kAllowTf32);
  if (setting == node.attributes.end()) return conv_rule(node.operation) != nullptr;
  const auto* const flag = std::get_if<std::int64_t>(&setting->second);
  return flag != nullptr && *flag != 0;
}

bool names_tf32(const std::vector<fe::NumericalNote_t>& notes) {
  return has_note(notes, fe::NumericalNote_t::TENSOR_CORE) ||
         has_note(notes, fe::NumericalNote_t::DOWN_CONVERT_INPUTS);
}

/// NONDETERMINISTIC is never among them, since ruling it out makes every plan deterministic.
std::vector<fe::NumericalNote_t> numerical_notes(const Description& description, Device device) {
  using enum fe::NumericalNote_t;
  if (device.kind == Device::Kind::kCpu) return {};
  std::vector<fe::NumericalNote_t> notes;
  if (has_attention(description)) notes.push_back(TENSOR_CORE);
  for (const Node& node : description.nodes) {
    if (uses_tf32(description, node)) {
      notes.insert(notes.end(), {TENSOR_CORE, DOWN_CONVERT_INPUTS});
    } else if (is_product(node) && !multiplies_floats(description, node)) {
      notes.push_back(TENSOR_CORE);
    }
  }
  return notes;
}

}  // namespace

PlanChoice Candidate::choice() const {
  return {engine, {{fe::KnobType_t::KERNEL_CFG, configuration}}};
}

std::string Candidate::name() const {
  return (options.engine.empty() ? "mixed" : options.engine) + "_cfg" +
         std::to_string(configuration);
}

std::int64_t engine_id_count() { return kEngineNames.size(); }

std::vector<Candidate> list_candidates(Graph& graph, Device device) {
  std::vector<Candidate> candidates;
  for (PlanOptions& options : graph.candidates(device)) {
    const std::int64_t engine =
        std::ranges::find(kEngineNames, options.engine) - kEngineNames.begin();
    if (engine == engine_id_count()) throw Error("the engine " + options.engine + " has no id");
    // Two uids may share a buffer.
    options.check_overlap = false;
    const std::int64_t earlier = std::ranges::count(candidates, engine, &Candidate::engine);
    candidates.push_back({engine, earlier, std::move(options)});
  }
  return candidates;
}

const Candidate* find_candidate(const std::vector<Candidate>& candidates,
                                const PlanChoice& choice) {
  if (choice.engine == 0) return &candidates.front();
  const auto knob = choice.knobs.find(fe::KnobType_t::KERNEL_CFG);
  const std::int64_t configuration = knob == choice.knobs.end() ? 0 : knob->second;
  const Candidate* found = nullptr;
  for (const Candidate& candidate : candidates) {
    if (candidate.engine != choice.engine) continue;
    if (found == nullptr || candidate.configuration == configuration) found = &candidate;
  }
  return found;
}

std::vector<fe::BehaviorNote_t> behavior_notes_on(Device device) {
  using enum fe::BehaviorNote_t;
  if (device.kind == Device::Kind::kCpu) return {};
  return {RUNTIME_COMPILATION, SUPPORTS_CUDA_GRAPH_NATIVE_API};
}

bool asks_for_determinism(const PlanFilter& filter) {
  return has_note(filter.without_numerical_notes, fe::NumericalNote_t::NONDETERMINISTIC);
}

bool set_tf32_as_asked(const PlanFilter& filter, Description& description) {
  const bool is_asked = names_tf32(filter.with_numerical_notes);
  if (!is_asked && !names_tf32(filter.without_numerical_notes)) return false;
  bool is_changed = false;
  for (Node& node : description.nodes) {
    if (!multiplies_floats(description, node) || uses_tf32(description, node) == is_asked) continue;
    node.attributes[kAllowTf32] = std::int64_t{is_asked ? 1 : 0};
    is_changed = true;
  }
  return is_changed;
}

std::optional<std::string> objection(const PlanFilter& filter, const Candidate& candidate,
                                     const Description& description) {
  const Device device = candidate.options.device;
  const std::string name = candidate.name();
  if (!passes(numerical_notes(description, device), filter.with_numerical_notes,
              filter.without_numerical_notes)) {
    return name + " is ruled out by its numerical notes";
  }
  if (!passes(behavior_notes_on(device), filter.with_behavior_notes,
              filter.without_behavior_notes)) {
    return name + " is ruled out by its behavior notes";
  }
  const auto is_in_name = [&name](const std::string& part) { return name.find(part) != name.npos; };
  if (std::ranges::any_of(filter.without_names, is_in_name)) return name + " is deselected";
  return std::nullopt;
}

}  // namespace treadle::cudnn
