// Writes the table of docs/support.md, or checks that it is current. Every plan is built by the
// real engines, over a driver and an NVRTC that do nothing. It also lists the kernels of those
// plans, for tests/cpp/shipped_targets_test.cpp.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <span>
#include <sstream>
#include <string_view>
#include <utility>

#include "rows.h"
#include "treadle/error.h"

namespace treadle::support_matrix {
namespace {

constexpr std::string_view kBegin =
    "<!-- From here on, `cmake --build build --target support_matrix` writes the table. -->\n\n";
constexpr std::string_view kEnd = "\n<!-- The end of the table. -->\n";
constexpr std::string_view kHeading =
    "| Operation or feature | Types | Hopper | Other GPUs | CPU |\n|---|---|---|---|---|\n";
constexpr std::array<Device, 3> kColumns = {
    {{Device::Kind::kCuda, 0}, {Device::Kind::kCuda, 1}, {Device::Kind::kCpu, 0}}};

void use_fake_gpus() {
  for (const char* name : {"TREADLE_CUDA_DRIVER", "TREADLE_NVRTC"})
    setenv(name, TREADLE_FAKE_CUDA, 1);
  setenv("FAKE_SECOND_CAPABILITY", "80", 1);
  setenv("TREADLE_CACHE_MAX_BYTES", "0", 1);
}

void append(std::string& list, std::string_view separator, std::string_view item) {
  list.append(list.empty() ? "" : separator).append(item);
}

/// Empty if no engine serves it.
std::string engines_of(const Row& row, DataType type, Device device) {
  Probe probe = {type};
  probe.graph.output(row.describe(probe));
  try {
    const Plan plan = probe.graph.build({device});
    std::string names;
    for (const std::string& engine : plan.engines()) {
      const std::string name = '`' + engine + '`';
      if (names.find(name) == std::string::npos) append(names, " + ", name);
    }
    return names;
  } catch (const Unsupported&) {
    return "";
  } catch (const Error& error) {
    throw Error(row.title + " in " + name_of(type) + ": " + error.what());
  }
}

/// It names types only where they differ in their engines.
std::string cell_of(const Row& row, Device device) {
  using Share = std::pair<std::string, std::string>;
  std::vector<Share> types_by_engine;
  for (const DataType type : row.types) {
    const std::string engines = engines_of(row, type, device);
    auto share = std::ranges::find(types_by_engine, engines, &Share::first);
    if (share == types_by_engine.end()) share = types_by_engine.insert(share, {engines, ""});
    append(share->second, ", ", name_of(type));
  }
  std::string cell;
  for (const auto& [engines, types] : types_by_engine) {
    if (engines.empty()) continue;
    append(cell, "; ", engines);
    if (types_by_engine.size() > 1) cell.append(" for ").append(types);
  }
  return cell.empty() ? "No" : cell;
}

std::string table() {
  std::string text(kHeading);
  for (const Row& row : rows()) {
    std::string types;
    for (const DataType type : row.types) append(types, ", ", name_of(type));
    text.append("| ").append(row.title).append(" | ").append(types);
    for (const Device device : kColumns) text.append(" | ").append(cell_of(row, device));
    text += " |\n";
  }
  return text;
}

/// Has the fake NVRTC print the kernels for a GPU, which must be served wherever an A100 is.
int plan(const char* capability, bool all_types) {
  use_fake_gpus();
  setenv("FAKE_CAPABILITY", capability, 1);
  for (const Row& row : rows()) {
    for (const DataType type : std::span(row.types).first(all_types ? row.types.size() : 1)) {
      setenv("FAKE_PRINT_KERNELS", "1", 1);
      if (!engines_of(row, type, kColumns[0]).empty()) continue;
      unsetenv("FAKE_PRINT_KERNELS");
      if (engines_of(row, type, kColumns[1]).empty()) continue;
      throw Error(row.title + " in " + name_of(type) + " is served on 80, not on " + capability);
    }
  }
  return 0;
}

int run(bool writes, const char* path) {
  std::ostringstream contents;
  contents << std::ifstream(path).rdbuf();
  std::string page = contents.str();
  const std::size_t marker = page.find(kBegin);
  const std::size_t end = page.find(kEnd, marker);
  if (end == std::string::npos) throw Error(std::string(path) + " lacks the table's markers");
  const std::size_t begin = marker + kBegin.size();

  use_fake_gpus();
  const std::string current = table();
  if (page.compare(begin, end - begin, current) == 0) return 0;
  if (writes) return std::ofstream(path) << page.replace(begin, end - begin, current) ? 0 : 1;
  std::cerr << current << '\n'
            << path << " differs from this table; build the target support_matrix\n";
  return 1;
}

}  // namespace
}  // namespace treadle::support_matrix

int main(int count, char** arguments) {
  const std::string_view mode = count == 3 ? arguments[1] : "";
  const bool plans = mode == "plan" || mode == "plan-all";
  if (mode != "check" && mode != "write" && !plans) {
    std::cerr << "usage: treadle_support_matrix check|write docs/support.md\n"
                 "       treadle_support_matrix plan|plan-all CAPABILITY\n";
    return 2;
  }
  try {
    if (plans) return treadle::support_matrix::plan(arguments[2], mode == "plan-all");
    return treadle::support_matrix::run(mode == "write", arguments[2]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
