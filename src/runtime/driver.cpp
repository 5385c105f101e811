#include "runtime/driver.h"

#include "runtime/library.h"
#include "runtime/stand_in.h"
#include "support/text.h"

namespace treadle::runtime {
namespace {

using support::concat;

// The first with tensor maps.
constexpr int kOldestVersion = 12000;

Driver open_driver() {
  if (has_stand_in()) return stand_in_driver();
  const auto chosen = environment("TREADLE_CUDA_DRIVER");
  try {
    const Library library(chosen.value_or("libcuda.so.1"));
    Driver api;
    api.path = library.path();
    // An old driver lacks functions, but its version says more than their names would.
    library.bind(api.get_version, "cuDriverGetVersion");
    if (api.get_version(&api.version) != cu::kSuccess) {
      throw Error(api.path + " reports no version, so it may be the toolkit's link-time stub");
    }
    if (api.version < kOldestVersion) {
      throw Error(concat(api.path, " supports CUDA ", cuda_version_text(api.version),
                         ", and Treadle needs ", cuda_version_text(kOldestVersion), " or later"));
    }
#define TREADLE_BIND(member, symbol, parameters) library.bind(api.member, #symbol);
    TREADLE_DRIVER_FUNCTIONS(TREADLE_BIND)
#undef TREADLE_BIND
    library.bind_if_present(api.context_resource, "cuCtxGetDevResource");
    library.bind_if_present(api.green_context_of, "cuStreamGetGreenCtx");
    return api;
  } catch (const Error& error) {
    throw Error(
        concat("no usable CUDA driver", chosen ? " at TREADLE_CUDA_DRIVER: " : ": ", error.what()));
  }
}

// Never destroyed, so that plans still work while the process's static objects are torn down.
const Driver& opened_driver() {
  static const auto* const api = new Driver(open_driver());
  return *api;
}

const Driver& started_driver() {
  const Driver& api = opened_driver();
  if (const cu::Result result = api.init(0); result != cu::kSuccess) {
    throw Error(concat("the driver ", api.path, " (CUDA ", cuda_version_text(api.version),
                       ") did not start: ", describe(result)));
  }
  return api;
}

}  // namespace

const Driver& driver() {
  static const Driver& api = started_driver();
  return api;
}

std::optional<int> driver_version() {
  try {
    return opened_driver().version;
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::string cuda_version_text(int version) {
  return concat(version / 1000, '.', version % 1000 / 10);
}

std::string describe(cu::Result result) {
  const char* name = nullptr;
  const char* text = nullptr;
  opened_driver().error_name(result, &name);
  opened_driver().error_string(result, &text);
  if (name == nullptr || text == nullptr) return concat("CUDA error ", result);
  return concat(name, " (", text, ")");
}

void throw_driver_error(cu::Result result, const char* action) {
  throw Error(concat(action, " failed: ", describe(result)));
}

}  // namespace treadle::runtime
