// What the tests of the graph, the planner and the runtime share.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "engines/engine.h"
#include "treadle/treadle.h"

namespace treadle::tests {

using testing::HasSubstr;
using testing::Not;

/// What `action` throws, as "InvalidArgument: ...", "Unsupported: ..." or "Error: ...".
std::string thrown_by(const std::function<void()>& action);

#define EXPECT_REFUSED(statement, words)                       \
  EXPECT_THAT(::treadle::tests::thrown_by([&] { statement; }), \
              testing::AllOf(testing::StartsWith("InvalidArgument: "), testing::HasSubstr(words)))

/// A graph of one attention, described field by field. By default B=2, Hq=6, Hk=3, Sq=5, Skv=7.
struct Case {
  Graph graph;
  TensorSpec q = {.dims = {2, 6, 5, 8}};
  TensorSpec k = {.dims = {2, 3, 7, 8}};
  TensorSpec v = {.dims = {2, 3, 7, 16}};
  AttentionOptions options;
  std::optional<OutputLayout> output = OutputLayout{};
  std::optional<OutputLayout> lse;

  /// Set by `describe`: Q, K and V, then the results.
  std::vector<Tensor> inputs;
  AttentionResult result;

  Graph& describe();
  void validate() { describe().validate(); }
};

/// While one exists, the engine "scripted" comes first in the list and does as it says.
struct ScriptedEngine {
  ScriptedEngine();
  ScriptedEngine(const ScriptedEngine&) = delete;
  ScriptedEngine& operator=(const ScriptedEngine&) = delete;
  ~ScriptedEngine();

  std::optional<std::string> decline;
  std::function<void(Device)> on_build = [](Device) {};
  std::function<void(const engines::Execution&)> on_run = [](const engines::Execution&) {};
  std::size_t workspace_bytes = 0;
  int alignment = 4;

  /// What it was last asked to build.
  graph::AttentionProblem problem;
  Knobs knobs;
};

/// An empty folder, removed with its contents.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  [[nodiscard]] std::string operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace treadle::tests
