#include "runtime/nvrtc.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <optional>
#include <vector>

#include "runtime/driver.h"
#include "runtime/library.h"
#include "runtime/sha256.h"
#include "support/text.h"
#include "treadle/system.h"

namespace treadle::runtime {
namespace {

namespace fs = std::filesystem;
using support::concat;

// The first with C++20 and sm_90a.
constexpr int kOldestVersion = 12000;
// Newest first. Version 11 is looked for only so that the error can say it is too old.
constexpr std::array kMajors = {13, 12, 11};

struct Search {
  std::mutex mutex;
  std::vector<std::string> added_directories;
  std::optional<Nvrtc> loaded;
};

Search& search() {
  static auto* const instance = new Search;
  return *instance;
}

struct Candidate {
  /// A path, or a bare name for the loader's cache to resolve.
  std::string name;
  int major = 0;

  [[nodiscard]] bool is_path() const { return name.find('/') != std::string::npos; }
};

std::string file_name(int major) {
  return "libnvrtc.so." + (major == 11 ? std::string("11.2") : std::to_string(major));
}

std::vector<std::string> search_directories(std::vector<std::string> directories) {
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH", "CUDA_ROOT"}) {
    if (const auto root = environment(variable)) {
      directories.insert(directories.end(), {*root + "/lib64", *root + "/lib"});
    }
  }
  for (auto& directory : loader_directories()) directories.push_back(std::move(directory));
  directories.emplace_back("/usr/local/cuda/lib64");
  return directories;
}

/// Best first.
std::vector<Candidate> candidates(const std::vector<std::string>& added_directories) {
  if (const auto chosen = environment("TREADLE_NVRTC")) return {{.name = *chosen}};

  std::vector<Candidate> found;
  for (const auto& directory : search_directories(added_directories)) {
    for (const int major : kMajors) {
      const fs::path path = fs::path(directory) / file_name(major);
      std::error_code ignored;
      if (fs::is_regular_file(path, ignored)) found.push_back({path.string(), major});
    }
  }
  for (const int major : kMajors) found.push_back({file_name(major), major});

  // A driver may not load what a later major version compiles.
  const int newest = driver_version().value_or(kMajors.front() * 1000) / 1000;
  const auto rank = [newest](const Candidate& candidate) {
    if (candidate.major * 1000 < kOldestVersion) return 2;
    return candidate.major > newest ? 1 : 0;
  };
  std::ranges::stable_sort(found, {}, rank);
  return found;
}

/// Digests the size and both ends of the file, which hold its build ID and its section table. The
/// path and date are left out, so that a cache can be filled on one machine and used on another.
std::optional<std::string> fingerprint(const std::string& path) {
  std::error_code error;
  const auto size = static_cast<std::streamsize>(fs::file_size(path, error));
  if (error) return std::nullopt;
  const std::streamsize part = std::min<std::streamsize>(size, 16384);
  std::string ends(2 * part, '\0');
  std::ifstream file(path, std::ios::binary);
  file.read(ends.data(), part).seekg(size - part).read(ends.data() + part, part);
  if (!file) return std::nullopt;
  return sha256(ends + std::to_string(size));
}

/// NVRTC opens this library by its bare name, which fails in a folder that the loader does not
/// search unless it is loaded already.
void preload_builtins(const Nvrtc& api) {
  const fs::path path =
      fs::path(api.path).replace_filename("libnvrtc-builtins.so." + cuda_version_text(api.version));
  std::error_code ignored;
  if (fs::exists(path, ignored)) const Library builtins(path);
}

Nvrtc open_nvrtc(const std::string& name) {
  const Library library(name);
  Nvrtc api;
  api.path = library.path();
  library.bind(api.get_version, "nvrtcVersion");
  int major = 0;
  int minor = 0;
  api.get_version(&major, &minor);
  api.version = major * 1000 + minor * 10;
  if (api.version < kOldestVersion) {
    throw Error(concat(api.path, " is version ", major, '.', minor, ", which is too old"));
  }
#define TREADLE_BIND(member, symbol, result, parameters) library.bind(api.member, #symbol);
  TREADLE_NVRTC_FUNCTIONS(TREADLE_BIND)
#undef TREADLE_BIND
  library.bind_if_present(api.count_architectures, "nvrtcGetNumSupportedArchs");
  if (api.count_architectures != nullptr) {
    library.bind(api.list_architectures, "nvrtcGetSupportedArchs");
    library.bind(api.ptx_size, "nvrtcGetPTXSize");
    library.bind(api.ptx, "nvrtcGetPTX");
  }
  preload_builtins(api);
  api.identity = fingerprint(api.path).value_or(concat(api.path, ' ', api.version));
  return api;
}

Nvrtc open_first_usable(const std::vector<std::string>& added_directories) {
  std::string reasons;
  for (const Candidate& candidate : candidates(added_directories)) {
    try {
      return open_nvrtc(candidate.name);
    } catch (const Error& error) {
      reasons += concat("\n  ", error.what());
    }
  }
  if (environment("TREADLE_NVRTC")) {
    reasons += "\n  TREADLE_NVRTC is set, so no other library was tried";
  } else {
    reasons += "\n  looked in:";
    for (const auto& directory : search_directories(added_directories)) reasons += ' ' + directory;
  }
  throw Error(concat("no usable NVRTC; Treadle needs version ", cuda_version_text(kOldestVersion),
                     " or later to compile kernels", reasons));
}

}  // namespace

const Nvrtc& nvrtc() {
  Search& state = search();
  const std::lock_guard lock(state.mutex);
  if (!state.loaded) state.loaded = open_first_usable(state.added_directories);
  return *state.loaded;
}

std::string expected_nvrtc_identity() {
  {
    Search& state = search();
    const std::lock_guard lock(state.mutex);
    if (state.loaded) return state.loaded->identity;
    const Candidate first = candidates(state.added_directories).front();
    if (first.is_path()) {
      if (auto identity = fingerprint(first.name)) return *identity;
    }
  }
  return nvrtc().identity;
}

}  // namespace treadle::runtime

void treadle::add_nvrtc_directory(const std::string& directory) {
  auto& state = runtime::search();
  const std::lock_guard lock(state.mutex);
  auto& added = state.added_directories;
  if (std::ranges::find(added, directory) == added.end()) added.push_back(directory);
}
