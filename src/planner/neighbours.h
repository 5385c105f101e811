// Lets an operation take over the regions on either side of it, as a prologue or an epilogue.
#pragma once

#include <functional>

#include "planner/steps.h"

namespace treadle::planner {

/// The regions around one step.
class Neighbours {
 public:
  Neighbours(const graph::TensorTable& tensors, std::vector<Step>& steps, int step)
      : tensors_(tensors), steps_(steps), step_(step) {}

  /// The region that alone writes the tensor, if it can be put off until this step; else null.
  [[nodiscard]] const codegen::Region* writer_of(int id) const;
  /// The first later region that reads the tensor and can run along with this step; else null.
  [[nodiscard]] const codegen::Region* reader_of(int id) const;
  /// Whether the caller, or a step besides this one and `region`, uses the tensor. If none does, it
  /// need not be stored, and a tensor that is no step's operand gets no memory.
  [[nodiscard]] bool is_used_beyond(int id, const codegen::Region* region) const;

  /// Whether the caller does not use the tensor, and `accepts` holds for each use by another step.
  [[nodiscard]] bool all_uses_beyond(
      int id, const codegen::Region* region,
      const std::function<bool(const Step&, const graph::Operand&)>& accepts) const;

  /// Makes the work of a region that was found above this step's. From then on the problem's
  /// `operands_of` must list what it reads and writes.
  codegen::Region take(const codegen::Region* region);

  /// The step that writes the tensor of one of this step's operands, if nothing else uses that
  /// tensor, the operand starts where it does, and the step can be put off until this one.
  [[nodiscard]] const Step* sole_writer_for(const graph::Operand& operand) const;
  /// The first later step of a kind that reads the tensor and can run along with this one, if this
  /// one alone writes it.
  template <class Problem>
  [[nodiscard]] const Step* first_reader_of(int id) const {
    return first_reader_of(
        id, [](const Step& step) { return std::holds_alternative<Problem>(step.problem); });
  }
  [[nodiscard]] bool is_used_beyond_step(int id, const Step* other) const;
  /// As for a region. The step's problem is gone afterwards.
  void take(const Step* step);

 private:
  [[nodiscard]] const Step* first_reader_of(int id, bool (*is_wanted)(const Step&)) const;
  [[nodiscard]] const Step* step_of(const codegen::Region* region) const;
  [[nodiscard]] bool is_movable(int step) const;
  [[nodiscard]] bool uses(const Step& step, int id) const;
  [[nodiscard]] bool writes_for(const Step& writer, const Step& user) const;
  [[nodiscard]] const codegen::Region* if_movable(int step) const;

  const graph::TensorTable& tensors_;
  std::vector<Step>& steps_;
  int step_;
};

/// Overloaded by a problem that absorbs regions, in a header that neighbours.cpp includes.
template <class Problem>
void absorb(Problem& /*problem*/, Neighbours& /*neighbours*/) {}

/// Gives each operation its turn, in order, and drops the regions that were taken.
void absorb_regions(const graph::TensorTable& tensors, std::vector<Step>& steps);

}  // namespace treadle::planner
