#pragma once

#include "engines/engine.h"

namespace treadle::engines {

extern const AttentionEngine kSm90Decode;

namespace sm90 {

/// Declines a batch too large for the decode kernel's 32-bit counts.
std::optional<std::string> decline_decode_count(const graph::AttentionProblem& problem);

/// Runs the sequences with at most `most_decode_tokens` queries. Takes the knobs that it knows.
std::unique_ptr<Executable> build_decode(const graph::AttentionProblem& problem, int device,
                                         Knobs& knobs);

}  // namespace sm90
}  // namespace treadle::engines
