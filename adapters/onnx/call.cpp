#include "call.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "allocator.h"
#include "support/call_counts.h"
#include "treadle/error.h"

namespace treadle::onnx {

struct Session::Program {
  Plan plan;
  RecipeInputs inputs;
};

namespace {

// A past that grows makes a new plan at each token. Kernels are cached apart, so plans are cheap.
constexpr std::size_t kMostPrograms = 256;

std::shared_ptr<void> workspace_of(const Session& session, std::size_t bytes) {
  if (bytes == 0) return nullptr;
  if (!session.queue) return {::operator new(bytes), [](void* data) { ::operator delete(data); }};
  Pool& pool = *session.queue->pool();
  return {pool.allocate(bytes), [&pool](void* data) { pool.release(data); }};
}

/// A kernel that met host memory would end the process's use of the GPU.
void* address_on(Device device, const ort::Value* value) {
  void* data = address_of(value);
  const int wanted = device.kind == Device::Kind::kCuda ? device.index : -1;
  if (data != nullptr && gpu_of(ort::api().place_of(value)).value_or(-1) != wanted) {
    throw InvalidArgument("a tensor is on another device than the session's");
  }
  return data;
}

}  // namespace

std::int64_t product(std::span<const std::int64_t> dims) {
  return std::accumulate(dims.begin(), dims.end(), std::int64_t{1}, std::multiplies());
}

Tensor Recipe::input(int address, TensorSpec spec) {
  return inputs_.addressed.emplace_back(graph.input(std::move(spec)), address).first;
}

void Recipe::output(int address, Tensor result, OutputLayout layout) {
  graph.output(result, std::move(layout));
  inputs_.addressed.emplace_back(result, address);
}

template <class Value>
Tensor Recipe::scalar(Value value, DataType type) {
  std::uint64_t bytes = 0;
  std::memcpy(&bytes, &value, sizeof(value));
  return inputs_.scalars.emplace_back(graph.host_scalar(type), bytes).first;
}

Tensor Recipe::integer(std::int64_t value) { return scalar(value, DataType::kInt64); }

Tensor Recipe::real(double value, DataType type) {
  if (type == DataType::kFloat64) return scalar(value, type);
  return scalar(static_cast<float>(value), DataType::kFloat32);
}

void add_to_key(PlanKey& key, const std::optional<Array>& array) {
  key.push_back(array ? std::ssize(array->dims) : -1);
  if (!array) return;
  key.push_back(static_cast<std::int64_t>(array->type));
  key.insert(key.end(), array->dims.begin(), array->dims.end());
}

Place place_among(const std::vector<Port>& ports, const Port& port) {
  const auto found = std::ranges::find(ports, port.name, &Port::name);
  if (port.name.empty() || found == ports.end()) return std::nullopt;
  return found - ports.begin();
}

Call::Call(Session& session, ort::KernelContext* context) : session_(session), context_(context) {
  if (!on_gpu()) return;
  // There is one only if another provider shares the GPU, and then the order is that stream's.
  stream_ = ort::get<ort::KernelContext>(ort::api().compute_stream, context);
  if (stream_ == nullptr) stream_ = session.queue->stream();
}

std::optional<Array> Call::input(Place place) const {
  if (!place) return std::nullopt;
  const ort::Api& api = ort::api();
  const ort::Value* value = nullptr;
  ort::check(api.input(context_, *place, &value));
  int type = 0;
  const std::int64_t* dims = nullptr;
  std::size_t rank = 0;
  ort::check(api.shape_of(value, &type, &dims, &rank));
  return Array{type_of(type).value(), Dims(dims, dims + rank), address_on(session_.device, value)};
}

void* Call::output(Place place, const Dims& dims) const {
  if (!place) return nullptr;
  ort::Value* value = nullptr;
  ort::check(ort::api().output(context_, *place, dims.data(), dims.size(), &value));
  return address_on(session_.device, value);
}

void Call::copy(void* to, const void* from, std::size_t bytes) const {
  if (on_gpu()) return session_.queue->copy(to, from, bytes, stream_);
  std::memmove(to, from, bytes);
}

std::shared_ptr<const Session::Program> Call::program_for(
    const PlanKey& key, const std::function<void(Recipe&)>& describe) const {
  std::unique_lock lock(session_.programs_mutex);
  if (const auto found = session_.programs.find(key); found != session_.programs.end()) {
    return found->second;
  }
  lock.unlock();
  Recipe recipe;
  describe(recipe);
  const Plan plan =
      recipe.graph.build({.device = session_.device, .check_overlap = recipe.checks_overlap});
  lock.lock();
  if (session_.programs.size() == kMostPrograms) session_.programs.clear();
  return session_.programs[key] =
             std::make_shared<Session::Program>(Session::Program{plan, std::move(recipe.inputs_)});
}

void Call::run(const char* op, const PlanKey& key, std::span<void* const> addresses,
               const std::function<void(Recipe&)>& describe) const {
  const auto program = program_for(key, describe);
  std::vector<Binding> bindings;
  bindings.reserve(program->inputs.addressed.size() + program->inputs.scalars.size());
  for (const auto& [tensor, address] : program->inputs.addressed) {
    bindings.push_back({tensor, addresses[address]});
  }
  for (const auto& [tensor, bytes] : program->inputs.scalars) bindings.push_back({tensor, &bytes});
  const std::size_t bytes = program->plan.workspace_bytes();
  const std::shared_ptr<void> workspace = workspace_of(session_, bytes);
  program->plan.execute(bindings, {workspace.get(), bytes}, stream_);
  for (const std::string& engine : program->plan.engines()) support::call_counts().add(op, engine);
}

}  // namespace treadle::onnx
