// Values that are not in memory, as one expression over those that are. A view of such a value is
// the same expression over views of its sources.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "codegen/region.h"
#include "graph/views.h"

namespace treadle::planner {

/// An input of the expression.
struct Source {
  codegen::Access::Source kind;
  /// Of the tensor; -1 for a position.
  int id;
  DataType type;
  graph::Placement placement;

  auto operator<=>(const Source&) const = default;  // NOLINT(modernize-use-nullptr)
};

class Formulas {
 public:
  codegen::Value read(const Source& source);
  codegen::Value constant(double value, DataType type) { return expression_.constant(value, type); }

  /// Of a value with these dims. Nothing if a source's strides cannot express the view.
  std::optional<codegen::Value> view(codegen::Value value, const graph::Dims& dims,
                                     const graph::View& view);

  /// Terms in all.
  [[nodiscard]] std::size_t size() const { return expression_.terms().size(); }
  [[nodiscard]] bool reads(codegen::Value value, int id) const;

  /// Whether a region can compute all these terms.
  [[nodiscard]] bool fits(std::span<const int> terms) const;

  /// Gives a region that has its dims an expression with these terms as results, and its inputs.
  void fill(codegen::Region& region, std::span<const int> terms) const;

 private:
  codegen::Expression expression_;
  /// By the number of the input.
  std::vector<Source> sources_;
  std::map<Source, int> numbers_;
};

}  // namespace treadle::planner
