#include "copies.h"

#include <climits>

#include "allocator.h"
#include "provider.h"
#include "treadle/error.h"

namespace treadle::onnx {
namespace {

bool can_copy(const ort::Transfer* /*self*/, const ort::Place* from, const ort::Place* to) {
  const auto is_known = [](const ort::Place* place) {
    return gpu_of(place) || ort::api().place_kind(place) == ort::Kind::kCpu;
  };
  return is_known(from) && is_known(to) && (gpu_of(from) || gpu_of(to));
}

void copy_value(const ort::Value* from, const ort::Value* to, void* stream) {
  const ort::Api& api = ort::api();
  const std::size_t bytes = ort::get(api.bytes_of, from);
  if (bytes != ort::get(api.bytes_of, to)) {
    throw InvalidArgument("the tensors of a copy differ in size; they must have the same");
  }
  const std::optional<int> source = gpu_of(api.place_of(from));
  const int gpu = source ? *source : gpu_of(api.place_of(to)).value();
  copy_and_wait(gpu, address_of(to), address_of(from), bytes, stream);
}

ort::Status* copy_values(ort::Transfer* /*self*/, const ort::Value** from, ort::Value** to,
                         ort::Stream** streams, std::size_t count) {
  return ort::guarded([&] {
    for (std::size_t i = 0; i < count; ++i) {
      const bool has_stream = streams != nullptr && streams[i] != nullptr;
      copy_value(from[i], to[i], has_stream ? ort::api().stream_handle(streams[i]) : nullptr);
    }
  });
}

ort::Status* run_copy_node(ort::RegisteredKernel* /*self*/, ort::KernelContext* context) {
  return ort::guarded([&] {
    const ort::Api& api = ort::api();
    const ort::Value* from = nullptr;
    ort::check(api.input(context, 0, &from));
    int type = 0;
    const std::int64_t* dims = nullptr;
    std::size_t rank = 0;
    ort::check(api.shape_of(from, &type, &dims, &rank));
    ort::Value* to = nullptr;
    ort::check(api.output(context, 0, dims, rank, &to));
    copy_value(from, to, ort::get<ort::KernelContext>(api.compute_stream, context));
  });
}

ort::Status* make_copy_kernel(void* /*state*/, const void* /*node*/, ort::RegisteredKernel** made) {
  static ort::RegisteredKernel kernel = {.compute = run_copy_node,
                                         .destroy = [](ort::RegisteredKernel* /*self*/) {}};
  *made = &kernel;
  return nullptr;
}

void register_copy(ort::Registry* registry, const char* op, ort::HostSide host) {
  const ort::Api& api = ort::api();
  ort::DefinitionBuilder* builder = nullptr;
  ort::check(api.create_builder(&builder));
  const ort::Owned<ort::DefinitionBuilder> owned_builder(builder, api.destroy_builder);
  ort::check(api.define_operator(builder, op));
  ort::check(api.define_domain(builder, ""));
  ort::check(api.define_versions(builder, 1, INT_MAX));
  ort::check(api.define_provider(builder, kProviderName));
  ort::check(
      (host == ort::HostSide::kInput ? api.define_input : api.define_output)(builder, 0, host));
  ort::Definition* definition = nullptr;
  ort::check(api.build_definition(builder, &definition));
  const ort::Owned<ort::Definition> owned_definition(definition, api.destroy_definition);
  ort::check(api.register_kernel(registry, definition, make_copy_kernel, nullptr));
}

}  // namespace

ort::Transfer* gpu_transfer() {
  static ort::Transfer transfer = {
      .destroy = [](ort::Transfer* /*self*/) {}, .can_copy = can_copy, .copy = copy_values};
  return &transfer;
}

const ort::Registry* copy_kernels() {
  static const ort::Registry* const kRegistry = [] {
    ort::Registry* registry = nullptr;
    ort::check(ort::api().create_registry(&registry));
    register_copy(registry, "MemcpyFromHost", ort::HostSide::kInput);
    register_copy(registry, "MemcpyToHost", ort::HostSide::kOutput);
    return registry;
  }();
  return kRegistry;
}

}  // namespace treadle::onnx
