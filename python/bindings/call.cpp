#include "call.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "arguments.h"
#include "owned_array.h"
#include "runtime/device.h"
#include "runtime/memory.h"
#include "runtime/partition.h"
#include "runtime/stand_in.h"
#include "support/call_counts.h"
#include "torch.h"
#include "treadle/error.h"

namespace treadle::python {
namespace {

constexpr int kGpuRowAlignment = 16;

std::string device_text(Device device) {
  return device.kind == Device::Kind::kCpu ? "the CPU" : "cuda:" + std::to_string(device.index);
}

[[noreturn]] void refuse_layout(const Array& array, const std::string& obstacle) {
  throw InvalidArgument(std::string(array.name) + " " + obstacle + ". Treadle cannot copy a " +
                        nb::inst_name(array.object).c_str() + "; pass a contiguous array");
}

void check_given_result(const Array& array, const ResultSpec& spec) {
  const auto refuse = [&](const std::string& problem) {
    throw InvalidArgument(std::string(spec.name) + " " + problem);
  };
  if (!array.writable) refuse("is read-only, but must be writable");
  check_type_and_dims(array, spec.type, spec.dims);
  if (std::ranges::find(array.strides, 0) != array.strides.end()) {
    refuse("has strides " + array.strides.text() + ", so its elements overlap; none may be 0");
  }
}

}  // namespace

void check_type_and_dims(const Array& array, DataType type, const Shape& dims) {
  if (array.type != type) {
    throw InvalidArgument(std::string(array.name) + " has type " + name_of(array.type) +
                          ", but must be " + name_of(type));
  }
  if (array.dims != dims) {
    throw InvalidArgument(std::string(array.name) + " has shape " + array.dims.text() +
                          ", but must have shape " + dims.text());
  }
}

std::optional<std::string> layout_obstacle(const Array& array, Access access) {
  if (array.dims.product() == 0) return std::nullopt;
  const auto bad_strides = [&](const std::string& rule) {
    return "has strides " + array.strides.text() + ", but " + rule;
  };
  if (std::ranges::any_of(array.strides, [](std::int64_t stride) { return stride < 0; })) {
    return bad_strides("none may be negative");
  }
  const int element = size_of(array.type);
  int alignment = element;  // A power of two.
  if (access == Access::kRows) {
    if (array.strides.back() != 1) return bad_strides("the last must be 1");
    // No copy aligns rows of an odd size. The planner has the better message for those.
    if (array.device.kind == Device::Kind::kCuda &&
        array.dims.back() * element % kGpuRowAlignment == 0) {
      alignment = kGpuRowAlignment;
    }
  }
  for (int axis = 0; axis + 1 < array.rank(); ++axis) {
    if ((array.strides[axis] * element & (alignment - 1)) != 0) {
      return bad_strides("all but the last must be multiples of " +
                         std::to_string(alignment / element));
    }
  }
  const auto excess = reinterpret_cast<std::uintptr_t>(array.data) & (alignment - 1);
  if (excess != 0) {
    return "starts " + std::to_string(excess) + " bytes past a multiple of " +
           std::to_string(alignment) + ", but must be aligned to that many bytes";
  }
  return std::nullopt;
}

ThreadState& this_thread() {
  thread_local ThreadState state;
  return state;
}

Call::Call(nb::handle first, const char* name, nb::handle stream)
    : framework_(framework_of(first)) {
  if (framework_.is_torch) torch::check_tensor(first, name);
  if (framework_.exchange != nullptr && stream.is_none()) {
    first_ = read_array(framework_, first, name, nullptr, true);
    stream_ = current_stream(*framework_.exchange, first_.device);
    return;
  }
  stream_ = current_stream(framework_, first);
  if (!stream.is_none()) {
    void* const chosen = PyLong_AsVoidPtr(stream.ptr());
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
    stream_is_current_ = chosen == stream_;
    stream_ = chosen;
  }
  first_ = read_array(framework_, first, name, stream_, stream_is_current_);
}

bool Call::library_is_deterministic() const {
  static const nb::handle kIsDeterministic = PyUnicode_InternFromString("is_deterministic");
  return nb::cast<bool>(framework_.adapter.attr(kIsDeterministic)());
}

Array Call::read(nb::handle object, const char* name) const {
  if (framework_of(object).is_torch) torch::check_tensor(object, name);
  return view(object, name);
}

Array Call::view(nb::handle object, const char* name) const {
  const Framework framework = framework_of(object);
  Array array = read_array(framework, object, name, stream_,
                           stream_is_current_ && framework.adapter.is(framework_.adapter));
  if (array.device.kind != first_.device.kind || array.device.index != first_.device.index) {
    throw InvalidArgument(std::string(name) + " is on " + device_text(array.device) + ", but " +
                          first_.name + " is on " + device_text(first_.device) +
                          "; all arrays must be on one device");
  }
  return array;
}

Array Call::read_elements(nb::handle object, const char* name) {
  Array input = read(object, name);
  make_readable(input, Access::kElements);
  return input;
}

void Call::make_readable(Array& input, Access access) {
  if (const auto obstacle = layout_obstacle(input, access)) copy(input, *obstacle);
}

void Call::copy(Array& input, const std::string& obstacle) {
  const Framework framework = framework_of(input.object);
  const nb::object copied = framework.adapter.attr("copy")(input.object);
  if (copied.is_none()) refuse_layout(input, obstacle);
  input = read(copied, input.name);
  must_wait_ = must_wait_ || !(framework.is_torch && framework_.is_torch);
}

Array Call::allocate(const ResultSpec& spec) {
  // It is PyTorch's fastest way to a new tensor.
  if (framework_.is_torch && spec.type == first_.type && spec.dims == first_.dims &&
      spec.strides == first_.strides) {
    return view(torch::empty_like(first_.object), spec.name);
  }
  static const nb::handle kEmpty = PyUnicode_InternFromString("empty");
  nb::object object = framework_.adapter.attr(kEmpty)(first_.object, spec.dims.tuple(),
                                                      spec.strides.tuple(), name_of(spec.type));
  if (object.is_none()) {
    object = new_owned_array(first_.device, spec.type, spec.dims, spec.strides);
    must_wait_ = true;
  }
  return view(object, spec.name);
}

Array Call::result(nb::handle given, const ResultSpec& spec) {
  if (given.is_none()) {
    Array made = allocate(spec);
    // No kernel will write it, and the program may go on to index with it.
    if (runtime::has_stand_in() && made.data != nullptr) {
      std::memset(made.data, 0, made.dims.product() * bits_in(made.type) / 8);
    }
    return made;
  }
  Array array = read(given, spec.name);
  check_given_result(array, spec);
  if (const auto obstacle = layout_obstacle(array, spec.access)) {
    if (!framework_of(given).adapter.is(framework_.adapter) || !framework_.allocates) {
      refuse_layout(array, *obstacle);
    }
    return allocate(spec);
  }
  return array;
}

void Call::run(std::string_view operation, PlanKey key, Arrays arrays, nb::handle engine,
               const Describe& describe, std::int64_t sm_margin) {
  ThreadState& thread = this_thread();
  const std::string named(to_optional_text(engine, "engine"));
  const PlanOptions options = {.device = first_.device,
                               .engine = named.empty() ? thread.engine : named,
                               .knobs = thread.knobs};
  const runtime::SmLimit limit(usable_sms(sm_margin), sm_margin > 0);
  const auto cached = find_plan(std::move(key), options, describe);
  std::vector<Binding> bindings = std::move(thread.bindings);
  bindings.clear();
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    if (arrays[i] != nullptr) bindings.push_back({cached->tensors[i], arrays[i]->data});
  }
  execute(cached->plan, bindings);
  thread.bindings = std::move(bindings);
  const std::string& chosen = cached->plan.engines().front();
  thread.last_engine = chosen;
  support::call_counts().add(operation, chosen);
}

int Call::usable_sms(std::int64_t margin) const {
  if (!on_gpu()) return runtime::kWholeGpu;
  int sms = runtime::sms_of_stream(first_.device.index, stream_);
  if (margin == 0) return sms;
  if (sms == runtime::kWholeGpu) sms = runtime::device_facts(first_.device.index).sm_count;
  return static_cast<int>(std::max<std::int64_t>(sms - margin, 1));
}

void Call::execute(const Plan& plan, const std::vector<Binding>& bindings) const {
  const std::size_t bytes = plan.workspace_bytes();
  const int gpu = first_.device.index;
  // PyTorch's allocator is faster than the driver's, and knows about PyTorch's graph captures.
  Array borrowed;
  if (bytes > 0 && on_gpu() && framework_.is_torch) {
    static const nb::handle kWorkspace = PyUnicode_InternFromString("workspace");
    borrowed = view(framework_.adapter.attr(kWorkspace)(first_.object, bytes), "workspace");
  }

  const nb::gil_scoped_release unlocked;
  std::shared_ptr<void> owned;
  if (bytes > 0 && borrowed.data == nullptr) {
    owned = on_gpu() ? runtime::allocate_on_stream(gpu, bytes, stream_)
                     : std::shared_ptr<void>(::operator new(bytes),
                                             [](void* data) { ::operator delete(data); });
  }
  plan.execute(bindings, {owned ? owned.get() : borrowed.data, bytes}, stream_);
  if (must_wait_ && on_gpu()) runtime::wait_for_stream(gpu, stream_);
}

nb::object Call::finish(const Array& written, nb::handle given) const {
  static const nb::handle kAdopt = PyUnicode_InternFromString("adopt");
  if (given.is_none()) {
    if (framework_.allocates) return written.object;
    return framework_.adapter.attr(kAdopt)(first_.object, written.object);
  }
  const Framework framework = framework_of(given);
  if (!written.object.is(given)) {
    framework.adapter.attr("fill")(given, written.object);
  } else if (framework.is_torch) {
    torch::mark_written(given);
  }
  return nb::borrow(given);
}

}  // namespace treadle::python
