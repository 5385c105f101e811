#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <string_view>

#include "fault.h"

namespace treadle::emulator {

inline std::string read_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) fail("cannot read ", path);
  std::ostringstream contents;
  contents << file.rdbuf();
  return std::move(contents).str();
}

/// A new temporary directory, removed with its contents.
class ScratchDirectory {
 public:
  ScratchDirectory() {
    std::string name = std::filesystem::temp_directory_path() / "treadle-emulator-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) fail("cannot create ", name);
    path_ = name;
  }
  ~ScratchDirectory() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
  ScratchDirectory(const ScratchDirectory&) = delete;
  ScratchDirectory& operator=(const ScratchDirectory&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  std::filesystem::path write(const std::string& name, std::string_view contents) {
    std::filesystem::path target = (path_ / name).lexically_normal();
    if (!target.native().starts_with(path_.lexically_normal().native() + "/")) {
      fail("the file name ", name, " leaves its directory");
    }
    std::filesystem::create_directories(target.parent_path());
    std::ofstream file(target, std::ios::binary);
    if (!(file << contents << std::flush)) fail("cannot write ", target);
    return target;
  }

 private:
  std::filesystem::path path_;
};

}  // namespace treadle::emulator
