// The format is described in docs/serialisation.md.
#pragma once

#include <span>

#include "description.h"

namespace treadle::cudnn {

struct SavedGraph {
  Description description;
  /// Absent if no plan was built.
  std::optional<PlanChoice> plan;
  /// The caller ruled out plans whose results vary between runs.
  bool deterministic = false;
};

Bytes encode(const SavedGraph& graph);
/// Throws InvalidArgument for damaged bytes, and Unsupported for those of a later format.
SavedGraph decode(std::span<const std::uint8_t> bytes);

/// Puts the header and the checksum around a payload.
Bytes seal(std::span<const std::uint8_t> payload);

/// 64 bits of the checksum at the end of `encode`'s result.
std::uint64_t short_digest(const Bytes& encoded);

/// The same for plans that differ only in names and outer sizes, which kernels do not depend on.
std::uint64_t family_of(Description description, const PlanChoice& plan);

}  // namespace treadle::cudnn
