#include "support.h"

#include <array>
#include <cstdlib>

#include "engines/attention/cpu.h"
#include "engines/attention/sm90.h"
#include "engines/attention/sm90_backward.h"
#include "engines/attention/sm90_decode.h"

namespace treadle::tests {
namespace {

ScriptedEngine* script = nullptr;

class ScriptedExecutable final : public engines::Executable {
 public:
  [[nodiscard]] std::size_t workspace_bytes() const override { return script->workspace_bytes; }
  [[nodiscard]] int alignment(const graph::Operand& /*operand*/) const override {
    return script->alignment;
  }
  void run(const engines::Execution& execution) const override { script->on_run(execution); }
};

const engines::AttentionEngine kScriptedAttention = {
    .name = "scripted",
    .decline = [](const graph::AttentionProblem&, Device) { return script->decline; },
    .build = [](const graph::AttentionProblem& problem, Device device,
                const Knobs& knobs) -> std::unique_ptr<engines::Executable> {
      script->problem = problem;
      script->knobs = knobs;
      script->on_build(device);
      return std::make_unique<ScriptedExecutable>();
    }};

}  // namespace

std::string thrown_by(const std::function<void()>& action) {
  try {
    action();
    return "nothing";
  } catch (const InvalidArgument& error) {
    return std::string("InvalidArgument: ") + error.what();
  } catch (const Unsupported& error) {
    return std::string("Unsupported: ") + error.what();
  } catch (const Error& error) {
    return std::string("Error: ") + error.what();
  }
}

Graph& Case::describe() {
  inputs = {graph.input(q), graph.input(k), graph.input(v)};
  result = graph.attention(inputs[0], inputs[1], inputs[2], options);
  if (output) graph.output(result.output, *output);
  if (lse) graph.output(result.lse, *lse);
  return graph;
}

ScriptedEngine::ScriptedEngine() { script = this; }
ScriptedEngine::~ScriptedEngine() { script = nullptr; }

TemporaryFolder::TemporaryFolder() {
  namespace fs = std::filesystem;
  std::string pattern = fs::temp_directory_path() / "treadle-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot create " + pattern);
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace treadle::tests

// The linker takes these in place of the lists in the static library.
std::span<const treadle::engines::AttentionEngine* const> treadle::engines::attention_engines() {
  static constexpr std::array kEngines = {&tests::kScriptedAttention, &kSm90Decode, &kSm90Attention,
                                          &kCpuAttention};
  return std::span(kEngines).subspan(tests::script == nullptr ? 1 : 0);
}

std::span<const treadle::engines::AttentionBackwardEngine* const>
treadle::engines::attention_backward_engines() {
  static constexpr std::array kEngines = {&kSm90AttentionBackward, &kCpuAttentionBackward};
  return kEngines;
}
