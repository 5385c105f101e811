#include "xla/handler.h"

#include <algorithm>
#include <span>

#include "support/call_counts.h"
#include "treadle/error.h"
#include "xla/plans.h"

namespace treadle::xla {
namespace {

void answer(ffi::PropertiesQuery& query, const ffi::Version& of_xla) {
  // XLA refuses a handler that is newer than itself, or one whose version it no longer serves.
  query.answer->version = {
      {sizeof(ffi::Version)}, ffi::kMajorVersion, std::min(of_xla.minor, ffi::kNewestMinorVersion)};
  query.answer->traits = ffi::kFitsCommandBuffers;
}

std::string_view view_of(const ffi::Text& text) { return {text.data, text.size}; }

std::string_view request_of(const ffi::Attributes& attributes) {
  for (std::int64_t i = 0; i < attributes.count; ++i) {
    if (attributes.kinds[i] == ffi::kTextAttribute && view_of(*attributes.names[i]) == "request") {
      return view_of(*static_cast<const ffi::Text*>(attributes.values[i]));
    }
  }
  throw InvalidArgument("the custom call has no attribute `request`");
}

ffi::Element element_of(DataType type) {
  switch (type) {
    case DataType::kBFloat16:
      return ffi::Element::kBFloat16;
    case DataType::kFloat16:
      return ffi::Element::kFloat16;
    case DataType::kFloat32:
      return ffi::Element::kFloat32;
    case DataType::kFloat64:
      return ffi::Element::kFloat64;
    case DataType::kInt32:
      return ffi::Element::kInt32;
    case DataType::kInt64:
      return ffi::Element::kInt64;
    default:
      return ffi::Element::kBool;
  }
}

void bind(const std::vector<Operand>& operands, const ffi::Buffers& buffers,
          std::vector<Binding>& bindings) {
  for (std::int64_t i = 0; i < std::ssize(operands); ++i) {
    const auto& [spec, tensor] = operands[i];
    const ffi::Buffer* const buffer = i < buffers.count ? buffers.items[i] : nullptr;
    if (buffer == nullptr || buffer->element != element_of(spec.type) ||
        !std::ranges::equal(std::span(buffer->dims, buffer->rank), spec.dims)) {
      throw InvalidArgument("the custom call has no buffer with the type and dims of " + spec.name);
    }
    if (tensor) bindings.push_back({*tensor, buffer->data});
  }
}

Workspace workspace_of(const PlannedRequest& planned, const ffi::Buffers& results) {
  Workspace workspace;
  if (results.count > std::ssize(planned.results)) {
    const ffi::Buffer& last = *results.items[results.count - 1];
    if (last.element == ffi::Element::kUInt8 && last.rank == 1) {
      workspace = {last.data, static_cast<std::size_t>(last.dims[0])};
    }
  }
  const std::size_t least = planned.plan.least_workspace_bytes();
  if (workspace.bytes < least) {
    throw InvalidArgument(
        "the program has a workspace of " + std::to_string(workspace.bytes) + " bytes, but needs " +
        std::to_string(least) +
        " here. It was lowered for another GPU, number of CPU threads or release of Treadle; "
        "lower it again");
  }
  if (workspace.bytes < planned.plan.workspace_bytes()) workspace.bytes = least;
  return workspace;
}

void run(const ffi::Call& call, Device device, void* stream) {
  const auto planned = plan_for(request_of(call.attributes), device);
  if (call.stage != ffi::kExecuteStage) return;
  std::vector<Binding> bindings;
  bindings.reserve(planned->inputs.size() + planned->results.size());
  bind(planned->inputs, call.arguments, bindings);
  bind(planned->results, call.results, bindings);
  planned->plan.execute(bindings, workspace_of(*planned, call.results), stream);
  support::call_counts().add(planned->operation, planned->plan.engines().front());
}

ffi::Failure fail(const ffi::Call& call, ffi::Code code, const std::exception& error) {
  const std::string message = std::string("Treadle: ") + error.what();
  ffi::FailureText text = {{sizeof(text)}, message.c_str(), code};
  return call.functions->fail(&text);
}

ffi::Failure handle(const ffi::Call& call, Device::Kind kind) {
  if (ffi::Extension* const extension = call.head.extension;
      extension != nullptr && extension->kind == ffi::kPropertiesQuery) {
    answer(*reinterpret_cast<ffi::PropertiesQuery*>(extension), call.functions->version);
    return nullptr;
  }
  ffi::Query<std::int32_t> index = {{sizeof(index)}, call.context, 0};
  ffi::Query<void*> stream = {{sizeof(stream)}, call.context, nullptr};
  if (kind == Device::Kind::kCuda) {
    if (ffi::Failure failure = call.functions->device(&index)) return failure;
  }
  if (kind == Device::Kind::kCuda && call.stage == ffi::kExecuteStage) {
    if (ffi::Failure failure = call.functions->stream(&stream)) return failure;
  }
  try {
    run(call, {kind, index.answer}, stream.answer);
    return nullptr;
  } catch (const InvalidArgument& error) {
    return fail(call, ffi::Code::kInvalidArgument, error);
  } catch (const Unsupported& error) {
    return fail(call, ffi::Code::kUnimplemented, error);
  } catch (const std::exception& error) {
    return fail(call, ffi::Code::kInternal, error);
  }
}

}  // namespace

ffi::Failure handle_on_cpu(ffi::Call* call) noexcept { return handle(*call, Device::Kind::kCpu); }

ffi::Failure handle_on_gpu(ffi::Call* call) noexcept { return handle(*call, Device::Kind::kCuda); }

}  // namespace treadle::xla
