#include "graph/tensors.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <numeric>

#include "support/text.h"

namespace treadle {

int size_of(DataType type) {
  switch (type) {
    case DataType::kFloat64:
    case DataType::kInt64:
      return 8;
    case DataType::kFloat32:
    case DataType::kInt32:
      return 4;
    case DataType::kFloat16:
    case DataType::kBFloat16:
      return 2;
    case DataType::kBool:
    case DataType::kFloat8E4M3:
    case DataType::kFloat8E5M2:
    case DataType::kInt8:
    case DataType::kUInt8:
    case DataType::kFloat4E2M1:
    case DataType::kInt4:
    case DataType::kFloat8E8M0:
      return 1;
  }
  support::refuse("type is ", static_cast<int>(type), ", which is not a DataType");
}

int bits_in(DataType type) {
  return type == DataType::kFloat4E2M1 || type == DataType::kInt4 ? 4 : 8 * size_of(type);
}

const char* name_of(DataType type) {
  switch (type) {
    case DataType::kFloat64:
      return "float64";
    case DataType::kFloat32:
      return "float32";
    case DataType::kFloat16:
      return "float16";
    case DataType::kBFloat16:
      return "bfloat16";
    case DataType::kInt32:
      return "int32";
    case DataType::kInt64:
      return "int64";
    case DataType::kBool:
      return "bool";
    case DataType::kFloat8E4M3:
      return "float8_e4m3fn";
    case DataType::kFloat8E5M2:
      return "float8_e5m2";
    case DataType::kInt8:
      return "int8";
    case DataType::kUInt8:
      return "uint8";
    case DataType::kFloat4E2M1:
      return "float4_e2m1fn";
    case DataType::kInt4:
      return "int4";
    case DataType::kFloat8E8M0:
      return "float8_e8m0fnu";
  }
  return "an unknown type";
}

}  // namespace treadle

namespace treadle::graph {
namespace {

using support::refuse;

// Of a ragged tensor.
constexpr std::size_t kBatchDim = 0;
constexpr std::size_t kRowDim = 2;

std::uint32_t next_tag() {
  static std::atomic<std::uint32_t> last;
  return ++last;
}

void check_ragged(const Label& label, const TensorSpec& spec) {
  const Ragged& ragged = *spec.ragged;
  if (spec.dims.size() <= kRowDim) {
    refuse(label, " is ragged with dims ", spec.dims, "; it needs (batch, head, row, ...)");
  }
  if (spec.strides[kRowDim] < 1) {
    refuse(label, " is ragged with strides ", spec.strides, "; its row stride must be positive");
  }
  if (ragged.multiplier < 1 || ragged.multiplier > kMaxBytes) {
    refuse(label, " has the ragged multiplier ", ragged.multiplier,
           "; use the row stride if the offsets count tokens, or 1 if they count elements");
  }
  if (ragged.total_rows.value_or(0) < 0) {
    refuse(label, " has total_rows ", *ragged.total_rows, "; it must not be negative");
  }
}

void check_strides(const Label& label, const TensorSpec& spec) {
  std::int64_t room = kMaxBytes / size_of(spec.type) - 1;
  for (std::size_t i = 0; i < spec.dims.size(); ++i) {
    if (spec.ragged && i == kBatchDim) continue;
    std::int64_t moves = spec.dims[i] - 1;
    if (spec.ragged && i == kRowDim) {
      moves = std::max({moves, spec.ragged->total_rows.value_or(0), std::int64_t{1}});
    }
    if (moves == 0) continue;
    if (spec.strides[i] < 0) {
      refuse(label, " has strides ", spec.strides, "; none may be negative, so pass a copy");
    }
    moves = std::max<std::int64_t>(moves, 1);
    if (spec.strides[i] > room / moves) {
      refuse(label, " with dims ", spec.dims, " and strides ", spec.strides,
             spec.ragged ? " and its total_rows" : "", " spans more than the limit of 2^48 bytes");
    }
    room -= spec.strides[i] * moves;
  }
}

/// Takes a ragged tensor as one sequence of `rows` rows.
Footprint packed_footprint(const TensorSpec& spec, std::int64_t rows) {
  std::array<std::int64_t, kMaxRank> dims = {};
  std::ranges::copy(spec.dims, dims.begin());
  dims[kBatchDim] = 1;
  dims[kRowDim] = rows;
  return {size_of(spec.type), std::span(dims).first(spec.dims.size()), spec.strides};
}

Footprint footprint_of_pairs(TensorSpec spec) {
  for (std::size_t axis = 0; axis < spec.dims.size(); ++axis) {
    std::int64_t& halved = spec.strides[axis] == 1 ? spec.dims[axis] : spec.strides[axis];
    halved = (halved + 1) / 2;
  }
  return {1, spec.dims, spec.strides};
}

}  // namespace

TensorTable::TensorTable() : tag_(next_tag()) {}

Tensor TensorTable::add(TensorRecord record) {
  if (size() == kMostTensors) {
    refuse("the graph has ", kMostTensors, " tensors, which is the most; split it into several");
  }
  records_.push_back(std::move(record));
  return {.id = size() - 1, .graph = tag_};
}

void TensorTable::check_handle(Tensor tensor, std::string_view argument) const {
  check_owner(tensor, argument);
  if (records_[tensor.id].depends_on_scores) {
    refuse(argument, " depends on the scores, which are never in memory; only pointwise, index ",
           "and a ScoreFunction take it");
  }
}

void TensorTable::check_owner(Tensor tensor, std::string_view argument) const {
  if (tensor.graph != tag_ || tensor.id < 0 || tensor.id >= size()) {
    refuse(argument, " (id ", tensor.id,
           ") is not a tensor of this graph; pass one that this graph returned");
  }
}

std::ostream& operator<<(std::ostream& out, const Label& label) {
  out << label.role;
  if (!label.name.empty() && label.name != label.role) out << " (\"" << label.name << "\")";
  return out;
}

bool is_float(DataType type) {
  return type == DataType::kFloat64 || type == DataType::kFloat32 || type == DataType::kFloat16 ||
         type == DataType::kBFloat16;
}

std::vector<std::int64_t> compact_strides(const Label& label, const std::vector<std::int64_t>& dims,
                                          std::span<const int> order) {
  std::vector<std::int64_t> strides(dims.size());
  std::int64_t stride = 1;
  for (std::size_t place = order.size(); place-- > 0;) {
    strides[order[place]] = stride;
    if (place == 0) break;
    const std::int64_t dim = std::max<std::int64_t>(dims[order[place]], 1);
    if (stride > kMaxBytes / dim) {
      refuse(label, " with dims ", dims, " spans more than the limit of 2^48 bytes");
    }
    stride *= dim;
  }
  return strides;
}

void complete_spec(const Label& label, TensorSpec& spec) {
  const std::size_t rank = spec.dims.size();
  if (rank > kMaxRank) refuse(label, " has rank ", rank, "; the most is ", kMaxRank);
  if (std::ranges::any_of(spec.dims, [](std::int64_t dim) { return dim < 0; })) {
    refuse(label, " has dims ", spec.dims, "; none may be negative");
  }
  if (spec.strides.empty()) {
    if (spec.ragged) {
      refuse(label, " is ragged but has no strides; for packed (token, head, column) storage give ",
             "(0, D, H * D, 1)");
    }
    std::array<int, kMaxRank> order = {};
    std::iota(order.begin(), order.end(), 0);
    spec.strides = compact_strides(label, spec.dims, std::span(order).first(rank));
  }
  if (spec.strides.size() != rank) {
    refuse(label, " has dims ", spec.dims, " but strides ", spec.strides,
           "; give one stride for each dim, or none");
  }
  if (spec.ragged) check_ragged(label, spec);
  check_strides(label, spec);
}

void check_writable(const Label& label, const TensorSpec& spec) {
  const Footprint footprint =
      spec.ragged ? packed_footprint(spec, spec.ragged->total_rows.value_or(spec.dims[kRowDim]))
                  : Footprint(size_of(spec.type), spec.dims, spec.strides);
  if (footprint.overlaps_itself()) {
    refuse(label, " with dims ", spec.dims, " and strides ", spec.strides,
           " overlaps itself; a result needs strides that give each element its own address");
  }
}

Footprint footprint_of(const TensorSpec& spec) {
  if (bits_in(spec.type) == 4) return footprint_of_pairs(spec);
  if (!spec.ragged) return {size_of(spec.type), spec.dims, spec.strides};
  const bool has_rows = spec.dims[kBatchDim] > 0 && spec.dims[kRowDim] > 0;
  return packed_footprint(spec, spec.ragged->total_rows.value_or(has_rows ? 1 : 0));
}

}  // namespace treadle::graph
