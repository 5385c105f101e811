// Runs probe.cpp in new processes, which see only the environment that the test gives them.
#pragma once

#include <array>
#include <cstdio>
#include <fstream>
#include <map>

#include "runtime/nvrtc.h"
#include "support.h"

namespace treadle::tests {

class ProbeTest : public testing::Test {
 protected:
  /// `limits` is shell text to run first, such as "ulimit -f 1;".
  [[nodiscard]] FILE* start(const std::string& actions, const std::string& limits = "") const {
    std::string command = limits + " exec env -i";
    for (const auto& [name, value] : environment) {
      command.append(" '").append(name).append("=").append(value).append("'");
    }
    return popen((command + " '" TREADLE_PROBE "' " + actions + " 2>&1").c_str(), "r");
  }

  /// Everything that the process printed.
  static std::string finish(FILE* process) {
    std::string output;
    std::array<char, 4096> part = {};
    while (std::fgets(part.data(), part.size(), process) != nullptr) output += part.data();
    pclose(process);
    return output;
  }

  [[nodiscard]] std::string probe(const std::string& actions,
                                  const std::string& limits = "") const {
    return finish(start(actions, limits));
  }

  /// Puts a fake NVRTC at `name` in the test's folder. No two have the same contents.
  std::string fake_nvrtc(const std::string& name) {
    std::string path = folder / name;
    std::filesystem::create_directories(std::filesystem::path(path).parent_path());
    std::filesystem::copy_file(TREADLE_FAKE_CUDA, path);
    std::ofstream(path, std::ios::app) << name;
    return path;
  }

  /// Empty if this machine has none.
  static std::string real_nvrtc() {
    try {
      return std::filesystem::absolute(runtime::nvrtc().path);
    } catch (const Error&) {
      return "";
    }
  }

  TemporaryFolder folder;
  std::string cache = folder / "cache";
  std::map<std::string, std::string> environment = {{"TREADLE_CACHE_DIR", cache},
                                                    {"TREADLE_CUDA_DRIVER", TREADLE_FAKE_CUDA},
                                                    {"TREADLE_NVRTC", TREADLE_FAKE_CUDA}};
};

}  // namespace treadle::tests
