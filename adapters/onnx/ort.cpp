#include "ort.h"

#include <mutex>
#include <string>

#include "support/text.h"

namespace treadle::onnx::ort {
namespace {

Api connected_api;

template <class Function>
void bind_place(Function*& function, void* const* table, int place) {
  function = reinterpret_cast<Function*>(table[place]);
}

/// Through the first version's table, which every runtime has.
Status* refusal(const Root& root, const std::string& message) {
  decltype(Api::create_status) create = nullptr;
  bind_place(create, root.functions(1), 0);
  return create(Code::kFail, message.c_str());
}

}  // namespace

Status* connect(const Root& root) {
  static std::mutex mutex;
  static void* const* connected_table = nullptr;
  const std::lock_guard lock(mutex);
  void* const* table = root.functions(kVersion);
  if (table == nullptr) {
    return refusal(root, support::concat("this is ONNX Runtime ", root.release(),
                                         ", and Treadle needs 1.", kVersion, " or later"));
  }
  if (connected_table == table) return nullptr;
  if (connected_table != nullptr) {
    return refusal(root, "Treadle is registered with another ONNX Runtime in this process");
  }
  connected_table = table;
#define TREADLE_BIND(place, member, Result, parameters) \
  bind_place(connected_api.member, table, place);
  TREADLE_ORT_FUNCTIONS(TREADLE_BIND)
  table = connected_api.provider_functions();
  TREADLE_ORT_PROVIDER_FUNCTIONS(TREADLE_BIND)
#undef TREADLE_BIND
  return nullptr;
}

const Api& api() { return connected_api; }

void check(Status* status) {
  if (status == nullptr) return;
  const std::string message = api().message_of(status);
  api().destroy_status(status);
  throw Error(message);
}

// Never the code for a provider's failure, on which Python's sessions retry on the CPU.
Status* status_of(const std::exception& error) {
  Code code = Code::kFail;
  if (dynamic_cast<const InvalidArgument*>(&error) != nullptr) code = Code::kInvalidArgument;
  if (dynamic_cast<const Unsupported*>(&error) != nullptr) code = Code::kNotImplemented;
  return api().create_status(code, error.what());
}

}  // namespace treadle::onnx::ort
