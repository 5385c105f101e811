// The tensors of a graph, and the checks that do not depend on the operation.
#pragma once

#include <cstdint>
#include <deque>
#include <iosfwd>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "graph/footprint.h"
#include "graph/score_step.h"
#include "treadle/tensor.h"

namespace treadle::graph {

enum class Storage {
  kInput,
  /// A result in a buffer of the caller's.
  kOutput,
  /// A result that lives in the workspace, if anything needs it.
  kIntermediate,
};

/// A graph has no more tensors, which also bounds its operations and its depth.
inline constexpr int kMostTensors = 1 << 15;

/// The memory of a view: its own strides, from an element of another tensor.
struct Alias {
  /// Not itself an alias.
  int base;
  std::int64_t offset;
};

struct TensorRecord {
  /// For a result, inferred afresh by every validation.
  TensorSpec spec;
  Storage storage = Storage::kInput;
  /// What the caller asked of an output.
  OutputLayout layout = {};
  /// Whether an operation needs it in the device's memory.
  bool is_read = false;
  /// Whether one of those needs it in aligned rows, with the last axis innermost.
  bool is_read_by_rows = false;
  /// Whether an operation takes its values from wherever they are: memory, registers or the host.
  bool is_consumed = false;
  /// A scalar in host memory.
  bool is_on_host = false;
  std::optional<double> constant = {};

  /// Whether it is in the device's memory even if nothing asks for that.
  bool is_in_memory = true;
  std::optional<Alias> alias = {};

  /// Whether it has a value only within a score function.
  bool depends_on_scores = false;
  /// How a score function computes it. Set for the result of every pointwise operation too.
  std::optional<ScoreStep> score_step = {};

  [[nodiscard]] bool is_needed() const {
    return is_read || is_consumed || storage == Storage::kOutput;
  }
};

/// The tensors of one graph. References to them stay valid as more are added.
class TensorTable {
 public:
  TensorTable();

  /// Throws InvalidArgument past `kMostTensors`.
  Tensor add(TensorRecord record);
  /// Throws InvalidArgument, naming `argument`, unless this table made the handle.
  void check_owner(Tensor tensor, std::string_view argument) const;
  /// Also refuses a tensor that depends on the scores.
  void check_handle(Tensor tensor, std::string_view argument) const;

  [[nodiscard]] int size() const { return static_cast<int>(records_.size()); }
  /// The `Tensor::graph` of its handles.
  [[nodiscard]] std::uint32_t tag() const { return tag_; }
  TensorRecord& operator[](int id) { return records_[id]; }
  const TensorRecord& operator[](int id) const { return records_[id]; }

 private:
  std::uint32_t tag_;
  std::deque<TensorRecord> records_;
};

/// Names a tensor in a message: by its part in an operation, and by the caller's name if any.
struct Label {
  std::string_view role;
  std::string_view name;
};
std::ostream& operator<<(std::ostream& out, const Label& label);

bool is_float(DataType type);

/// Strides of a tensor without gaps, given its dims' indices from the outermost to the innermost.
std::vector<std::int64_t> compact_strides(const Label& label, const std::vector<std::int64_t>& dims,
                                          std::span<const int> order);

/// Checks a description on its own, and fills in its strides if it has none.
void complete_spec(const Label& label, TensorSpec& spec);

/// Refuses a layout in which two elements of a result would share an address.
void check_writable(const Label& label, const TensorSpec& spec);

/// The memory that a complete description is known to occupy. For a ragged tensor without
/// `total_rows`, that is the first row.
Footprint footprint_of(const TensorSpec& spec);

}  // namespace treadle::graph
