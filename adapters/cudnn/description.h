// A graph as plain values: what is lowered, serialised, and changed by shape overrides.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cudnn_frontend/generic_graph.h"
#include "support/text.h"

namespace treadle::cudnn {

inline constexpr std::size_t kMostNodes = 4096;
inline constexpr std::size_t kMostTensors = 16384;
/// Of a node's inputs, of its outputs and of its attributes.
inline constexpr std::size_t kMostEntries = 1024;
/// Of dims, strides and list attributes.
inline constexpr std::size_t kLongestList = 16;
inline constexpr std::size_t kLongestName = 4096;

/// A position in `Description::tensors`.
using Index = int;

struct TensorEntry : TensorProperties {
  std::optional<Index> ragged_offset;
};

using Node = BasicNode<Index>;

struct Description {
  fe::DataType_t io_type = fe::DataType_t::NOT_SET;
  fe::DataType_t intermediate_type = fe::DataType_t::NOT_SET;
  fe::DataType_t compute_type = fe::DataType_t::NOT_SET;
  std::vector<TensorEntry> tensors;
  /// Each comes after those whose results it reads.
  std::vector<Node> nodes;
};

struct Snapshot {
  Description description;
  /// The caller's tensor behind each entry.
  std::vector<SharedTensor*> sources;
};

/// Copies the tensors that the nodes use, in the order of first use, and gives each a uid.
Snapshot take_snapshot(const Settings& settings, const std::vector<RecordedNode>& nodes);

/// Tells the caller's tensors what was inferred. Those that no node uses get spare uids.
void write_back(const Description& description, const std::vector<SharedTensor*>& sources,
                const std::vector<std::shared_ptr<SharedTensor>>& declared);

/// Checks the limits, the indices, the enumerations and that no uid is used twice.
void check_structure(const Description& description);

Description with_overrides(Description description, const Overrides& overrides);

bool has_attention(const Description& description);

std::string json_of(const Description& description);
/// Appends it as one line to the log that cuDNN Frontend's environment variables ask for.
void log_if_asked(const Description& description);

const char* name_of(fe::DataType_t type);
fe::DataType_t checked_type(std::int64_t number);

/// For messages: `tensor "q" (uid 3)`.
std::string label_of(const TensorProperties& tensor);

template <class... Parts>
[[noreturn, gnu::cold]] void decline(const Parts&... parts) {
  throw Unsupported(support::concat(parts...));
}

template <class... Parts>
[[noreturn, gnu::cold]] void missing(const Parts&... parts) {
  throw MissingAttribute(support::concat(parts...));
}

}  // namespace treadle::cudnn
