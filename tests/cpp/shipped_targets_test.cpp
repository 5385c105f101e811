// The kernels of the support matrix, as planned for each kind of GPU. They are tuned for Hopper, so
// a spill passes here.
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <set>
#include <sstream>

#include "shipped.h"

namespace treadle::shipped {
namespace {

/// Fails unless such a GPU is served wherever an A100 is, within its shared memory.
std::vector<runtime::KernelSource> kernels_planned_for(int capability) {
  const std::string mode = wants_all_kernels() ? "plan-all " : "plan ";
  FILE* const planner =
      popen(("'" TREADLE_SUPPORT_MATRIX "' " + mode + std::to_string(capability)).c_str(), "r");
  std::stringstream printed;
  std::array<char, 4096> part = {};
  while (const std::size_t count = std::fread(part.data(), 1, part.size(), planner)) {
    printed << std::string_view(part.data(), count);
  }
  EXPECT_EQ(pclose(planner), 0);

  std::vector<runtime::KernelSource> kernels;
  for (runtime::KernelSource kernel = {"kernel", "", ""};
       std::getline(printed, kernel.architecture) && std::getline(printed, kernel.text, '\0');) {
    kernels.push_back(kernel);
  }
  return kernels;
}

/// Its header, such as "norm/chain.cuh".
std::string header_of(const runtime::KernelSource& kernel) {
  const std::size_t start = kernel.text.find('"') + 1;
  return kernel.text.substr(start, kernel.text.find('"', start) - start);
}

/// Its function's name, which opens a line.
std::string entry_of(const runtime::KernelSource& kernel) {
  const std::size_t end = kernel.text.find("(const __grid_constant__");
  const std::size_t start = kernel.text.rfind('\n', end) + 1;
  return kernel.text.substr(start, end - start);
}

/// One kernel of each group is compiled. In the quick sample most groups are whole folders.
std::string group_of(const runtime::KernelSource& kernel) {
  const std::set<std::string> apart = {"conv_sm80", "attention_backward_by_keys_sm80",
                                       "treadle_delta_rule_gradients"};
  std::string entry = entry_of(kernel);
  if (wants_more_kernels() || apart.contains(entry)) return entry;
  const std::string header = header_of(kernel);
  return header.substr(0, header.find('/'));
}

/// These are slow to compile, or only assist a family whose main kernel lies in another folder.
bool stands_for_family(const std::string& header) {
  return std::ranges::none_of(
      std::array{"rowwise/append", "routing/long_top_k", "attention/", "mask_plan/", "matmul/"},
      [&header](const char* start) { return header.starts_with(start); });
}

/// Kernels do not tell sm_100 from sm_103, nor sm_120 from sm_121, so each pair takes turns.
bool is_left_to_sibling(int capability, const std::string& group) {
  if (capability < 100 || wants_more_kernels()) return false;
  return (group.size() + capability) % 2 == 0;
}

class ShippedTargets : public testing::TestWithParam<int> {};

TEST_P(ShippedTargets, CompileAKernelOfEachFamily) {
  std::set<std::string> groups;
  for (const runtime::KernelSource& kernel : kernels_planned_for(GetParam())) {
    if (!stands_for_family(header_of(kernel)) && !wants_more_kernels()) continue;
    const std::string group = group_of(kernel);
    if (!groups.insert(group).second && !wants_all_kernels()) continue;
    if (is_left_to_sibling(GetParam(), group)) continue;
    try {
      EXPECT_EQ(compiled(kernel).cubin.substr(1, 3), "ELF") << kernel.text;
    } catch (const std::exception& error) {
      ADD_FAILURE() << kernel.text << error.what();
    }
  }
  EXPECT_GE(groups.size(), 13);
  EXPECT_THAT(groups, testing::Contains("conv_sm80"));
}

/// The other tests of shipped kernels cover Hopper.
std::vector<int> capabilities() {
  std::vector<int> all = {80, 89, 100, 103, 120, 121};
  if (wants_more_kernels()) all.insert(all.end(), {86, 90});
  return all;
}

INSTANTIATE_TEST_SUITE_P(, ShippedTargets, testing::ValuesIn(capabilities()),
                         [](const auto& test) { return "sm_" + std::to_string(test.param); });

}  // namespace
}  // namespace treadle::shipped
