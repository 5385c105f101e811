// What every operation does between Python's arguments and `Plan::execute`.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "array.h"
#include "framework.h"
#include "plan_cache.h"

namespace treadle::python {

/// What engines ask of an array's layout. None takes negative strides or misaligned elements.
enum class Access {
  kElements,
  /// Whole rows: the last stride is 1, and on a GPU each row starts at a multiple of 16 bytes.
  kRows,
};

struct ResultSpec {
  const char* name;
  DataType type;
  Shape dims;
  /// Dense; used if the result is allocated.
  Shape strides;
  Access access;
};

void check_type_and_dims(const Array& array, DataType type, const Shape& dims);

/// Why engines cannot use the array in place, if they cannot. It reads on from the array's name.
std::optional<std::string> layout_obstacle(const Array& array, Access access);

struct ThreadState {
  Knobs knobs;
  /// For calls that name none.
  std::string engine;
  std::optional<std::string> last_engine;
  /// Lent to each call, which then allocates none.
  std::vector<Binding> bindings;
};

ThreadState& this_thread();

/// One call of an operation. Its first array decides the device, the default stream and the
/// library of the results.
class Call {
 public:
  /// `stream` is an integer or None.
  Call(nb::handle first, const char* name, nb::handle stream);

  [[nodiscard]] Array& first() { return first_; }
  [[nodiscard]] bool library_is_deterministic() const;
  [[nodiscard]] Array read(nb::handle object, const char* name) const;
  /// Copied if engines cannot read its elements in place.
  [[nodiscard]] Array read_elements(nb::handle object, const char* name);

  /// Replaces an input by a dense copy if its layout does not allow `access`.
  void make_readable(Array& input, Access access);
  /// Replaces an input by a dense copy. `obstacle` is for the error if its library cannot copy.
  void copy(Array& input, const std::string& obstacle);

  /// Where the plan writes a result: `given`, or a new array if that is None or engines cannot
  /// write it in place.
  [[nodiscard]] Array result(nb::handle given, const ResultSpec& spec);

  /// `operation` is a literal. `key` holds whatever `describe` depends on. `engine` is a string or
  /// None. Persistent kernels leave `sm_margin` of the stream's SMs to other work.
  void run(std::string_view operation, PlanKey key, Arrays arrays, nb::handle engine,
           const Describe& describe, std::int64_t sm_margin = 0);

  /// What to return for a result, after `run`.
  [[nodiscard]] nb::object finish(const Array& written, nb::handle given) const;

 private:
  [[nodiscard]] bool on_gpu() const { return first_.device.kind == Device::Kind::kCuda; }
  /// `read` without the checks that an array made by this call cannot fail.
  [[nodiscard]] Array view(nb::handle object, const char* name) const;
  [[nodiscard]] Array allocate(const ResultSpec& spec);
  /// For a `runtime::SmLimit`.
  [[nodiscard]] int usable_sms(std::int64_t margin) const;
  void execute(const Plan& plan, const std::vector<Binding>& bindings) const;

  Framework framework_;
  void* stream_ = nullptr;
  bool stream_is_current_ = true;
  Array first_;
  /// The call made an array whose lifetime nothing ties to the stream.
  bool must_wait_ = false;
};

}  // namespace treadle::python
