// The plans of a graph, as cuDNN's callers see them: numbered, named, and with notes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lowering.h"

namespace treadle::cudnn {

struct Candidate {
  std::int64_t engine = 0;
  /// Its place among those that the engine offers.
  std::int64_t configuration = 0;
  PlanOptions options;

  [[nodiscard]] PlanChoice choice() const;
  [[nodiscard]] std::string name() const;
};

std::int64_t engine_id_count();

/// Best first. Throws Unsupported if there is none.
std::vector<Candidate> list_candidates(Graph& graph, Device device);

/// Null if the engine does not serve the graph. A configuration that it does not offer, as after an
/// upgrade, gives its first.
const Candidate* find_candidate(const std::vector<Candidate>& candidates, const PlanChoice& choice);

std::vector<fe::BehaviorNote_t> behavior_notes_on(Device device);

bool asks_for_determinism(const PlanFilter& filter);

/// The notes that a float32 product has only with TF32 turn that on if selected, and off if
/// deselected. It is kept in the description, and so in a serialised graph. Returns whether
/// anything changed.
bool set_tf32_as_asked(const PlanFilter& filter, Description& description);

/// Why the filter rules the plan out, its workspace aside.
std::optional<std::string> objection(const PlanFilter& filter, const Candidate& candidate,
                                     const Description& description);

}  // namespace treadle::cudnn
