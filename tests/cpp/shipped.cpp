#include "shipped.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <sstream>

#include "runtime/library.h"
#include "treadle/system.h"

namespace treadle::shipped {
namespace {

/// Lets a machine without a CUDA toolkit use the wheel that `make test` installs.
void add_nvrtc_wheels() {
  std::error_code absent;
  for (const auto& python : std::filesystem::directory_iterator(TREADLE_VENV "/lib", absent)) {
    for (const char* wheel : {"cu13", "cuda_nvrtc"}) {
      add_nvrtc_directory(python.path() / "site-packages/nvidia" / wheel / "lib");
    }
  }
}

}  // namespace

std::vector<std::string> faults_in(const std::string& log) {
  std::vector<std::string> faults;
  bool spills_reported = false;
  std::istringstream lines(log);
  for (std::string line; std::getline(lines >> std::ws, line);) {
    const auto has = [&line](const char* text) { return line.find(text) != std::string::npos; };
    const bool reports_spills = has("spill stores");
    spills_reported = spills_reported || reports_spills;
    const bool spills = reports_spills && !has(" 0 bytes spill stores, 0 bytes spill loads");
    const bool warns = has("warning") && !line.starts_with("Remark");
    if (spills || warns || has("(C75")) faults.push_back(line);
  }
  if (!spills_reported) faults.emplace_back("ptxas gave no account of spills");
  return faults;
}

runtime::Compilation compiled(const runtime::KernelSource& source) {
  add_nvrtc_wheels();
  return runtime::compile(source);
}

std::vector<std::string> faults_of(const runtime::KernelSource& source) {
  return faults_in(compiled(source).log);
}

void expect_no_faults(const std::string& label, const runtime::KernelSource& source) {
  std::string faults;
  for (const std::string& fault : faults_of(source)) faults += " | " + fault;
  if (!faults.empty()) ADD_FAILURE() << "FAULT " << label << faults;
}

bool wants_more_kernels() {
  return wants_all_kernels() || runtime::environment("TREADLE_TEST_MORE_KERNELS") == "1";
}

bool wants_all_kernels() { return runtime::environment("TREADLE_TEST_ALL_KERNELS") == "1"; }

}  // namespace treadle::shipped
