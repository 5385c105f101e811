#include "cudnn_frontend/generic_graph.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "built_plan.h"
#include "gpu.h"
#include "runtime/memory.h"
#include "runtime/partition.h"
#include "serialisation.h"

namespace treadle::cudnn {

using support::refuse;

struct GenericGraph::State {
  struct Listed {
    Candidate candidate;
    std::unique_ptr<const BuiltPlan> built = {};
  };

  std::vector<std::shared_ptr<SharedTensor>> tensors;
  std::vector<RecordedNode> nodes;

  /// As validated, or deserialised.
  std::optional<Description> description;
  Dims bound_uids;
  Device device;
  int sms = runtime::kWholeGpu;
  bool shapes_vary = false;
  std::vector<Listed> plans;
  std::optional<std::int64_t> chosen;

  void describe(Description lowered) {
    bound_uids.clear();
    for (const TensorEntry& tensor : lowered.tensors) {
      if (!tensor.is_virtual && !tensor.value) bound_uids.push_back(*tensor.uid);
    }
    std::ranges::sort(bound_uids);
    description = std::move(lowered);
  }

  [[nodiscard]] const Description& validated() const {
    if (!description && nodes.empty()) missing("the graph has no output, and no operation");
    if (!description) refuse("the graph is not validated; call validate or build first");
    return *description;
  }

  [[nodiscard]] Description current(const Settings& settings) const {
    return description ? *description : take_snapshot(settings, nodes).description;
  }

  [[nodiscard]] std::vector<Candidate> candidates() const {
    const runtime::SmLimit limit(sms);
    Lowered lowered = lower(validated(), {device});
    return list_candidates(lowered.graph, device);
  }

  [[nodiscard]] const Listed& listed(std::int64_t index) const {
    if (index < 0 || index >= std::ssize(plans)) {
      refuse("there is no plan ", index, "; the graph has ", plans.size());
    }
    return plans[index];
  }

  [[nodiscard]] const BuiltPlan& built(std::int64_t index) const {
    const auto& plan = listed(index).built;
    if (!plan) refuse("plan ", index, " is not built; call build_plan_at_index first");
    return *plan;
  }

  void require_plans() const {
    if (plans.empty()) refuse("the graph has no plan; call create_execution_plans first");
  }

  void list_plans() {
    std::vector<Candidate> all = candidates();
    plans.clear();
    chosen.reset();
    for (Candidate& candidate : all) plans.push_back({std::move(candidate)});
  }

  /// Other engines may serve the graph afterwards.
  void follow(const PlanFilter& filter) {
    if (description && set_tf32_as_asked(filter, *description) && !plans.empty()) list_plans();
  }

  /// Returns why the filter rules the plan out, if it does.
  std::optional<std::string> build(std::int64_t index, const PlanFilter& filter) {
    const Candidate& candidate = listed(index).candidate;
    if (auto reason = objection(filter, candidate, validated())) return reason;
    auto& plan = plans[index].built;
    const bool deterministic = asks_for_determinism(filter);
    const std::size_t most_bytes =
        shapes_vary ? 0
                    : std::max<std::int64_t>(filter.most_workspace_bytes.value_or(INT64_MAX), 0);
    if (!plan || plan->is_deterministic() != deterministic ||
        (!shapes_vary && plan->workspace_bytes({}) > most_bytes)) {
      plan =
          std::make_unique<const BuiltPlan>(validated(), candidate, deterministic, sms, most_bytes);
    }
    const auto bytes = static_cast<std::int64_t>(plan->workspace_bytes({}));
    if (bytes <= filter.most_workspace_bytes.value_or(bytes)) return std::nullopt;
    plan.reset();
    if (chosen == index) chosen.reset();
    return support::concat(candidate.name(), " needs a workspace of ", bytes, " bytes");
  }
};

GenericGraph::GenericGraph() : state_(std::make_unique<State>()) {}
GenericGraph::~GenericGraph() = default;

void GenericGraph::add_tensor(std::shared_ptr<SharedTensor> tensor) {
  state_->tensors.push_back(std::move(tensor));
}

void GenericGraph::add_node(RecordedNode node) {
  const auto is_null = [](const auto& entry) { return !entry.second; };
  std::erase_if(node.inputs, is_null);
  std::erase_if(node.outputs, is_null);
  state_->nodes.push_back(std::move(node));
  state_->description.reset();
  state_->plans.clear();
  state_->chosen.reset();
}

void GenericGraph::validate() {
  State& state = *state_;
  // cuDNN validates an empty graph too.
  if (state.nodes.empty()) return;
  auto [description, sources] = take_snapshot(settings, state.nodes);
  log_if_asked(description);
  const Device device = resolve_device(settings.device);
  Lowered lowered = lower(std::move(description), {device});
  // Callers expect the limits of attention's engines to show here, and others when plans are
  // sought.
  if (has_attention(lowered.description)) lowered.graph.check_support({device});
  write_back(lowered.description, sources, state.tensors);
  state.describe(std::move(lowered.description));
  state.device = device;
  state.sms = resolve_sms(device, settings.sm_count);
  state.shapes_vary = settings.overrides_shapes;
  state.plans.clear();
  state.chosen.reset();
}

TensorProperties GenericGraph::tensor_of(std::int64_t uid) const {
  const Description description = state_->current(settings);
  const auto tensor = std::ranges::find(description.tensors, uid, &TensorEntry::uid);
  if (tensor == description.tensors.end()) refuse("the graph uses no tensor with uid ", uid);
  return *tensor;
}

const Dims& GenericGraph::bound_uids() const { return state_->bound_uids; }

std::uint64_t GenericGraph::key() const {
  return short_digest(encode({state_->current(settings), {}}));
}

std::string GenericGraph::print() const { return json_of(state_->current(settings)); }

void GenericGraph::create_plans() {
  state_->follow(filter);
  state_->list_plans();
}

void GenericGraph::create_plan(const PlanChoice& choice) {
  for (const auto& [knob, value] : choice.knobs) {
    if (knob != fe::KnobType_t::KERNEL_CFG || value < 0) {
      decline("knob ", static_cast<int>(knob), " is ", value,
              "; Treadle's one knob is KERNEL_CFG, which counts from 0");
    }
  }
  state_->follow(filter);
  const std::vector<Candidate> candidates = state_->candidates();
  const Candidate* found = find_candidate(candidates, choice);
  if (found == nullptr) {
    decline("engine ", choice.engine, " does not serve this graph; engine ",
            candidates.front().engine, " does");
  }
  state_->plans.push_back({*found});
}

void GenericGraph::check_support() const {
  state_->require_plans();
  state_->follow(filter);
  std::string reasons;
  for (const auto& plan : state_->plans) {
    const auto reason = objection(filter, plan.candidate, state_->validated());
    if (!reason) return;
    reasons += "\n  " + *reason;
  }
  decline("no plan is left", reasons);
}

void GenericGraph::build_plans(bool all) {
  state_->require_plans();
  state_->follow(filter);
  std::optional<std::int64_t> best;
  std::string reasons;
  for (std::int64_t index = 0; index < plan_count() && (all || !best); ++index) {
    if (const auto reason = state_->build(index, filter)) {
      reasons += "\n  " + *reason;
    } else if (!best) {
      best = index;
    }
  }
  if (!best) decline("no plan is left", reasons);
  build_plan(*best);
}

void GenericGraph::build_plan(std::int64_t index) {
  state_->follow(filter);
  if (const auto reason = state_->build(index, filter)) decline(*reason);
  state_->chosen = index;
  if (settings.kernel_record) {
    settings.kernel_record->add(family_of(state_->validated(), plan_choice(index)), serialize());
  }
}

std::int64_t GenericGraph::plan_count() const { return std::ssize(state_->plans); }

std::int64_t GenericGraph::chosen_plan() const {
  if (!state_->chosen) refuse("no plan is built; call build or build_plans first");
  return *state_->chosen;
}

PlanChoice GenericGraph::plan_choice(std::int64_t index) const {
  return state_->listed(index).candidate.choice();
}

std::string GenericGraph::plan_name(std::int64_t index) const {
  return state_->listed(index).candidate.name();
}

std::vector<fe::BehaviorNote_t> GenericGraph::behavior_notes(std::int64_t index) const {
  return behavior_notes_on(state_->listed(index).candidate.options.device);
}

std::int64_t GenericGraph::workspace_bytes(std::int64_t index, const Overrides& overrides) const {
  return static_cast<std::int64_t>(state_->built(index).workspace_bytes(overrides));
}

std::int64_t GenericGraph::most_workspace_bytes() const {
  std::size_t most = 0;
  for (const auto& plan : state_->plans) {
    if (plan.built) most = std::max(most, plan.built->workspace_bytes({}));
  }
  return static_cast<std::int64_t>(most);
}

std::string GenericGraph::explain() const { return state_->built(chosen_plan()).plan().explain(); }

std::int64_t GenericGraph::engine_count() { return engine_id_count(); }

std::vector<KnobRange> GenericGraph::knobs_of(std::int64_t engine) const {
  if (engine < 0 || engine >= engine_count()) refuse("there is no engine ", engine);
  const std::int64_t count = std::ranges::count(state_->candidates(), engine, &Candidate::engine);
  if (count == 0) return {};
  return {{fe::KnobType_t::KERNEL_CFG, 0, count - 1, 1}};
}

bool GenericGraph::runs_on_gpu() const { return state_->device.kind == Device::Kind::kCuda; }

void GenericGraph::execute(const Call& call) const {
  state_->built(call.plan ? *call.plan : chosen_plan()).execute(call);
}

void GenericGraph::autotune(const Call& call) {
  using Clock = std::chrono::steady_clock;
  constexpr int kRounds = 3;
  constexpr int kRunsInRound = 8;
  const auto time = [&](const BuiltPlan& plan) {
    const auto start = Clock::now();
    for (int run = 0; run < kRunsInRound; ++run) plan.execute(call);
    if (runs_on_gpu()) runtime::wait_for_stream(state_->device.index, call.stream);
    return Clock::now() - start;
  };
  std::pair fastest = {Clock::duration::max(), chosen_plan()};
  for (int round = 0; round < kRounds; ++round) {
    for (std::int64_t index = 0; index < plan_count(); ++index) {
      if (const auto& plan = state_->plans[index].built)
        fastest = std::min(fastest, {time(*plan), index});
    }
  }
  state_->chosen = fastest.second;
}

void GenericGraph::write_cuda_graph(Call call, void* cuda_graph, bool replace) const {
  if (!runs_on_gpu()) decline("this graph runs on the CPU, so it cannot fill a CUDA graph");
  capture_into(cuda_graph, replace, state_->device.index, [&](void* stream) {
    call.stream = stream;
    execute(call);
  });
}

Bytes GenericGraph::serialize() const {
  SavedGraph saved = {state_->current(settings), {}, asks_for_determinism(filter)};
  if (const auto index = state_->chosen) {
    saved.plan = plan_choice(*index);
    saved.deterministic = state_->built(*index).is_deterministic();
  }
  return encode(saved);
}

void GenericGraph::deserialize(const Bytes& bytes) {
  SavedGraph saved = decode(bytes);
  auto state = std::make_unique<State>();
  state->device = resolve_device(settings.device);
  state->sms = resolve_sms(state->device, settings.sm_count);
  state->shapes_vary = settings.overrides_shapes;
  state->describe(lower(std::move(saved.description), {state->device}).description);
  PlanFilter saved_filter;
  if (saved.deterministic)
    saved_filter.without_numerical_notes = {fe::NumericalNote_t::NONDETERMINISTIC};
  // The plan may have been chosen for another device.
  const std::vector<Candidate> candidates = state->candidates();
  const Candidate* found = find_candidate(candidates, saved.plan.value_or(PlanChoice()));
  state->plans.push_back({found != nullptr ? *found : candidates.front()});
  state->build(0, saved_filter);
  state->chosen = 0;
  state_ = std::move(state);
  filter = std::move(saved_filter);
}

}  // namespace treadle::cudnn
