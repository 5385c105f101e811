#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graph/append_node.h"
#include "graph/attention.h"
#include "graph/dropout_mask_node.h"
#include "graph/merge_node.h"
#include "treadle/plan.h"

namespace treadle::codegen {
struct Region;
struct RowChain;
}  // namespace treadle::codegen
namespace treadle::graph {
struct MatmulProblem;
struct GroupedReduceProblem;
struct TopKProblem;
struct SortProblem;
struct CombineProblem;
}  // namespace treadle::graph

namespace treadle::engines {

struct Execution {
  /// The address of each tensor, indexed by `Operand::id`. Null only for an empty tensor.
  std::span<void* const> addresses;
  /// Aligned to 16 bytes, with arbitrary contents.
  void* workspace = nullptr;
  void* stream = nullptr;
  /// Like the workspace, but null if the caller gave only the least.
  void* spare = nullptr;
};

/// One operation, ready to run. On a GPU the plan has made its device current.
class Executable {
 public:
  virtual ~Executable() = default;
  [[nodiscard]] virtual std::size_t workspace_bytes() const { return 0; }
  /// Further scratch memory that makes it faster, but that it can do without.
  [[nodiscard]] virtual std::size_t spare_bytes() const { return 0; }
  /// Whether those can be so many that a caller's fixed workspace may well lack them.
  [[nodiscard]] virtual bool has_large_spare() const { return false; }
  /// Bytes to which this operand's address must be aligned. The plan checks it before any launch.
  [[nodiscard]] virtual int alignment(const graph::Operand& operand) const {
    return size_of(operand.type);
  }
  /// Whole lines for `Plan::explain`, on what the engine's name leaves unsaid.
  [[nodiscard]] virtual std::string details() const { return {}; }
  virtual void run(const Execution& execution) const = 0;
};

template <class Problem>
struct Engine {
  std::string_view name;
  /// Why the engine does not serve the problem, and what would work; nothing if it does.
  std::optional<std::string> (*decline)(const Problem& problem, Device device);
  /// Throws InvalidArgument for a knob that is unknown or out of range.
  std::unique_ptr<Executable> (*build)(const Problem& problem, Device device, const Knobs& knobs);
  /// The knob sets worth timing on a problem that it serves, the best guess first: that is the
  /// empty set, which is also all that an engine without this function offers.
  std::vector<Knobs> (*offer)(const Problem& problem, Device device) = nullptr;
};

using AttentionEngine = Engine<graph::AttentionProblem>;
using AttentionBackwardEngine = Engine<graph::AttentionBackwardProblem>;
using DropoutMaskEngine = Engine<graph::DropoutMaskProblem>;
using AppendEngine = Engine<graph::AppendProblem>;
using MergeEngine = Engine<graph::MergeProblem>;
using MatmulEngine = Engine<graph::MatmulProblem>;
using RegionEngine = Engine<codegen::Region>;
using ChainEngine = Engine<codegen::RowChain>;

/// Each list has the best first.
std::span<const AttentionEngine* const> attention_engines();
std::span<const AttentionBackwardEngine* const> attention_backward_engines();

std::span<const AttentionEngine* const> engines_for(const graph::AttentionProblem& problem);
std::span<const AttentionBackwardEngine* const> engines_for(
    const graph::AttentionBackwardProblem& problem);
std::span<const DropoutMaskEngine* const> engines_for(const graph::DropoutMaskProblem& problem);
std::span<const AppendEngine* const> engines_for(const graph::AppendProblem& problem);
std::span<const MergeEngine* const> engines_for(const graph::MergeProblem& problem);
std::span<const MatmulEngine* const> engines_for(const graph::MatmulProblem& problem);
std::span<const Engine<graph::GroupedReduceProblem>* const> engines_for(
    const graph::GroupedReduceProblem& problem);
std::span<const Engine<graph::TopKProblem>* const> engines_for(const graph::TopKProblem& problem);
std::span<const Engine<graph::SortProblem>* const> engines_for(const graph::SortProblem& problem);
std::span<const Engine<graph::CombineProblem>* const> engines_for(
    const graph::CombineProblem& problem);
std::span<const RegionEngine* const> engines_for(const codegen::Region& region);
std::span<const ChainEngine* const> engines_for(const codegen::RowChain& chain);

}  // namespace treadle::engines
