#include "attention_call.h"

#include <cstddef>
#include <string>
#include <utility>

#include "arguments.h"
#include "score_program.h"
#include "torch.h"
#include "treadle/error.h"

namespace treadle::python::attention {
namespace {

/// The fields of `treadle._options.Options`. It starts with the arrays from kBias to kMaskBits.
enum Field : std::uint8_t {
  kRngState = kMaskBits - kBias + 1,
  kLayout,
  kScale,
  kCausal,
  kDiagonal,
  kWindowLeft,
  kWindowRight,
  kSoftcap,
  kDropout,
  kDeterministic,
  kEngine,
  kBatchInvariant,
  kMaxQLength,
  kOutDtype,
  kSimulateNvfp4,
  kMaskBlock,
  kSiluDivisor,
  kScoreProgram,
  kScoreArrays,
  /// PyTorch's dispatcher leaves it out if it is 0.
  kSmMargin,
  kFieldCount
};

constexpr std::array<const char*, kRngState> kOptionalArrayNames = {
    "bias",           "sinks",      "alibi_slopes", "q_lengths", "kv_lengths",      "q_offsets",
    "kv_offsets",     "page_table", "v_page_table", "kv_starts", "k_descale",       "v_descale",
    "q_descale",      "qv",         "out_scale",    "out_amax",  "mask_by_queries", "mask_by_keys",
    "mask_intervals", "mask_bits"};

/// Where a caller's array has the graph's head and row dims. A packed array has no batch dim.
struct Axes {
  int head;
  int row;
};

constexpr Axes kBshd = {.head = 2, .row = 1};
constexpr Axes kBhsd = {.head = 1, .row = 2};
constexpr Axes kPacked = {.head = 1, .row = 0};
constexpr Axes kPackedLse = {.head = 0, .row = 1};

bool is_sequence(Role role) {
  return role <= kV || role == kQv || (role >= kOut && role <= kGradV);
}
bool has_columns(Role role) { return role != kLse && role != kGradLse; }

Role offsets_role(Role role) {
  return role == kK || role == kV || role == kGradK || role == kGradV ? kKvOffsets : kQOffsets;
}

bool is_pool(const Request& request, Role role) {
  if (role == kV && request.arrays[kVPageTable] != nullptr) return true;
  return (role == kK || role == kV) && request.arrays[kPageTable] != nullptr;
}

const Array* offsets_of(const Request& request, Role role) {
  return is_pool(request, role) ? nullptr : request.arrays[offsets_role(role)];
}

Axes axes_of(const Request& request, Role role) {
  if (offsets_of(request, role) != nullptr) return has_columns(role) ? kPacked : kPackedLse;
  return has_columns(role) && !request.heads_first ? kBshd : kBhsd;
}

/// The rest is for `Graph::validate`. This much is needed to tell which dim is which.
void check_ranks(const Request& request) {
  for (const Role role : {kQ, kK, kV, kQv}) {
    if (request.arrays[role] == nullptr) continue;
    const Array& array = *request.arrays[role];
    const Array* offsets = offsets_of(request, role);
    if (offsets != nullptr && (offsets->rank() != 1 || offsets->dims[0] == 0)) {
      throw InvalidArgument(std::string(offsets->name) + " has shape " + offsets->dims.text() +
                            ", but must have shape (batch + 1,)");
    }
    if (array.rank() == (offsets != nullptr ? 3 : 4)) continue;
    if (is_pool(request, role)) {
      throw InvalidArgument(std::string(array.name) + " has shape " + array.dims.text() +
                            ", but with a page table must have the 4 dims " +
                            (request.heads_first ? "(pages, heads, page size, size)"
                                                 : "(pages, page size, heads, size)"));
    }
    const std::string dense =
        request.heads_first ? "(batch, heads, rows, size)" : "(batch, rows, heads, size)";
    const char* offsets_name = offsets_role(role) == kQOffsets ? "q_offsets" : "kv_offsets";
    throw InvalidArgument(std::string(array.name) + " has shape " + array.dims.text() +
                          ", but must have the 4 dims " + dense + " without " + offsets_name +
                          ", and the 3 dims (tokens, heads, size) with them");
  }
}

/// Refuses what the graph would never be told of.
void check_all_is_used(const Request& request) {
  if (request.arrays[kPageTable] != nullptr && request.arrays[kKvOffsets] != nullptr) {
    throw InvalidArgument(
        "kv_offsets is given with page_table, but pages are not packed; pass kv_lengths instead");
  }
  for (const Role role : {kMaskByKeys, kMaskIntervals, kMaskBits}) {
    if (request.arrays[role] == nullptr || request.arrays[kMaskByQueries] != nullptr) continue;
    throw InvalidArgument(std::string(request.arrays[role]->name) +
                          " is given without the rest of its plan");
  }
  if (const DataType type = request.arrays[kQ]->type;
      size_of(type) > 1 && request.options.output_type.value_or(type) != type) {
    throw InvalidArgument(std::string("out_dtype is given but q has type ") + name_of(type) +
                          "; it is for float8_e4m3fn and float8_e5m2");
  }
  if (request.max_q_length && request.arrays[kQOffsets] == nullptr) {
    throw InvalidArgument("max_q_length is " + std::to_string(*request.max_q_length) +
                          ", but must be None without q_offsets, since q's shape then gives it");
  }
}

nb::handle field(const nb::tuple& options, int position) {
  return NB_TUPLE_GET_ITEM(options.ptr(), position);
}

std::optional<Dropout> dropout_of(nb::handle value) {
  double probability = 0;
  if (!nb::try_cast(value, probability) || !(probability >= 0 && probability < 1)) {
    refuse_value("dropout", value, "a probability of at least 0 and below 1");
  }
  if (probability == 0) return std::nullopt;
  return Dropout{.probability = probability, .seed = {}, .offset = {}};
}

std::optional<std::int64_t> max_q_length_of(nb::handle value) {
  const auto length = to_optional_integer(value, "max_q_length");
  if (length.value_or(0) < 0) refuse_value("max_q_length", value, "0 or more, or None");
  return length;
}

std::optional<DataType> out_type_of(nb::handle name) {
  if (name.is_none()) return std::nullopt;
  constexpr std::array kTypes = {DataType::kBFloat16, DataType::kFloat16, DataType::kFloat8E4M3,
                                 DataType::kFloat8E5M2};
  return kTypes[to_choice(name, "out_dtype",
                          {"bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"})];
}

void check_is_whole(const nb::tuple& options) {
  if (options.size() != kSmMargin && options.size() != kFieldCount) {
    refuse_value("options", options, "a whole Options tuple");
  }
}

std::int64_t sm_margin_of(const nb::tuple& options) {
  if (options.size() == kSmMargin) return 0;
  const nb::handle value = field(options, kSmMargin);
  const std::int64_t margin = to_optional_integer(value, "sm_margin").value_or(-1);
  if (margin < 0) refuse_value("sm_margin", value, "a number of SMs, 0 or more");
  return margin;
}

Request scalars_of(const nb::tuple& options) {
  check_is_whole(options);
  const bool top_left =
      to_choice(field(options, kDiagonal), "diagonal", {"bottom_right", "top_left"}) == 1;
  return {
      .heads_first = to_choice(field(options, kLayout), "layout", {"bshd", "bhsd"}) == 1,
      .options = {.scale = to_optional_number(field(options, kScale), "scale"),
                  .causal = to_bool(field(options, kCausal), "causal"),
                  .diagonal = top_left ? Diagonal::kTopLeft : Diagonal::kBottomRight,
                  .window_left = to_optional_integer(field(options, kWindowLeft), "window[0]"),
                  .window_right = to_optional_integer(field(options, kWindowRight), "window[1]"),
                  .softcap = to_optional_number(field(options, kSoftcap), "softcap"),
                  .fill_unused_rows = true,
                  .dropout = dropout_of(field(options, kDropout)),
                  .batch_invariant = to_bool(field(options, kBatchInvariant), "batch_invariant"),
                  .output_type = out_type_of(field(options, kOutDtype)),
                  .simulate_nvfp4 = to_bool(field(options, kSimulateNvfp4), "simulate_nvfp4"),
                  .silu_divisor = to_optional_number(field(options, kSiluDivisor), "divisor")},
      .deterministic = to_bool(field(options, kDeterministic), "deterministic"),
      .max_q_length = max_q_length_of(field(options, kMaxQLength)),
      .mask_block = to_optional_integer(field(options, kMaskBlock), "mask_block").value_or(0),
      .score_program = to_optional_text(field(options, kScoreProgram), "score_program")};
}

}  // namespace

Description::Description(const Request& request, Graph& graph)
    : request_(request), graph_(graph), options_(request.options) {
  options_.q_lengths = optional_input(kQLengths);
  options_.kv_lengths = optional_input(kKvLengths);
  options_.bias = optional_input(kBias);
  options_.alibi_slopes = optional_input(kAlibiSlopes);
  options_.sinks = optional_input(kSinks);
  options_.k_page_table = optional_input(kPageTable);
  options_.v_page_table = optional_input(kVPageTable);
  if (!options_.v_page_table) options_.v_page_table = options_.k_page_table;
  options_.kv_starts = optional_input(kKvStarts);
  add_descale(kQDescale, kQ, options_.q_descale, options_.q_block_scales);
  add_descale(kKDescale, kK, options_.k_descale, options_.k_block_scales);
  add_descale(kVDescale, kV, options_.v_descale, options_.v_block_scales);
  options_.output_scale = optional_input(kOutScale);
  if (const auto map = optional_input(kMaskByQueries)) {
    options_.mask = {*map, optional_input(kMaskByKeys), optional_input(kMaskIntervals),
                     optional_input(kMaskBits), request.mask_block};
  }
  if (const Array* bias = request.arrays[kBias];
      options_.v_page_table && bias != nullptr && bias->rank() > 0 && bias->dims.back() != 1) {
    options_.max_kv_length = bias->dims.back();
  }
  if (options_.dropout) {
    options_.dropout->seed = input(kSeed);
    options_.dropout->offset = input(kOffset);
  }
  for (const Role role : {kQOffsets, kKvOffsets, kQ, kK, kV}) optional_input(role);
  options_.qv = optional_input(kQv);
  if (!request.score_program.empty()) {
    options_.score_function = add_score_function(graph, request.score_program, score_extents(),
                                                 std::span(request.arrays).subspan(kScoreArray),
                                                 std::span(tensors_).subspan(kScoreArray));
  }
}

void Description::add_descale(Role role, Role of, std::optional<Tensor>& descale,
                              std::optional<BlockScales>& block_scales) {
  const Array* const array = request_.arrays[role];
  if (array == nullptr || array->type != DataType::kFloat8E8M0) {
    descale = optional_input(role);
    return;
  }
  TensorSpec scales = array->spec();
  if (scales.dims.size() != 4) {
    throw InvalidArgument(std::string(array->name) + " has rank " + std::to_string(array->rank()) +
                          ", but block scales must have 4 dims, in the order of their values', "
                          "which cannot be packed");
  }
  if (!request_.heads_first) {
    std::swap(scales.dims[1], scales.dims[2]);
    std::swap(scales.strides[1], scales.strides[2]);
  }
  const bool along_sequence = scales.dims[3] == request_.arrays[of]->dims.back();
  tensors_[role] = graph_.input(std::move(scales));
  block_scales = {tensors_[role], along_sequence};
}

std::array<std::int64_t, 4> Description::score_extents() const {
  const std::vector<std::int64_t> q = spec(kQ).dims;
  const auto capacity = [this](Role cache, const Array* table) {
    return spec(cache).dims[2] * (table != nullptr && table->rank() > 1 ? table->dims[1] : 1);
  };
  const Array* const table = request_.arrays[kPageTable];
  const Array* const v_table = request_.arrays[kVPageTable];
  const std::int64_t keys =
      std::min(capacity(kK, table), capacity(kV, v_table != nullptr ? v_table : table));
  return {q[0], q[1], q[2], options_.max_kv_length.value_or(keys)};
}

Tensor Description::input(Role role) { return tensors_[role] = graph_.input(spec(role)); }

std::optional<Tensor> Description::optional_input(Role role) {
  if (request_.arrays[role] == nullptr) return std::nullopt;
  return input(role);
}

void Description::output(Role role, Tensor result) {
  if (request_.arrays[role] == nullptr) return;
  TensorSpec layout = spec(role);
  graph_.output(result, {std::move(layout.strides), layout.ragged, std::move(layout.name)});
  tensors_[role] = result;
}

TensorSpec Description::spec(Role role) const {
  const Array& array = *request_.arrays[role];
  TensorSpec spec = array.spec();
  while ((role == kBias || role == kGradBias) && spec.dims.size() < 4) {
    spec.dims.insert(spec.dims.begin(), 1);
    spec.strides.insert(spec.strides.begin(), 0);
  }
  if (role == kOutAmax) spec.strides = {1, 1, 1, 1};
  if (!is_sequence(role)) return spec;

  const Axes axes = axes_of(request_, role);
  spec.dims = {array.dims[0], array.dims[axes.head], array.dims[axes.row]};
  spec.strides = {array.strides[0], array.strides[axes.head], array.strides[axes.row]};
  if (has_columns(role)) {
    spec.dims.push_back(array.dims.back());
    spec.strides.push_back(array.strides.back());
  }
  if (const Array* offsets = offsets_of(request_, role)) {
    spec.dims[0] = offsets->dims[0] - 1;
    spec.strides[0] = 0;
    if (offsets_role(role) == kQOffsets)
      spec.dims[2] = request_.max_q_length.value_or(spec.dims[2]);
    spec.ragged = Ragged{.offsets = tensors_[offsets_role(role)],
                         .multiplier = array.strides[axes.row],
                         .total_rows = array.dims[axes.row]};
  }
  return spec;
}

bool is_plain_torch_call(nb::handle q, nb::handle k, nb::handle v, const nb::tuple& options) {
  check_is_whole(options);
  if (nb::len(field(options, kScoreArrays)) > 0) return false;
  constexpr int kOptionArrays = kRngState + 1;
  std::array<nb::handle, kBias + kOptionArrays> arrays = {q, k, v};
  for (int i = 0; i < kOptionArrays; ++i) arrays[kBias + i] = field(options, i);
  return torch::is_plain_call(arrays);
}

AttentionCall::AttentionCall(nb::handle q, nb::handle k, nb::handle v, const nb::tuple& options,
                             nb::handle stream)
    : call_(q, "q", stream),
      request_(scalars_of(options)),
      engine_(field(options, kEngine)),
      sm_margin_(sm_margin_of(options)) {
  request_.arrays[kQ] = &call_.first();
  keep(kK, call_.read(k, "k"));
  keep(kV, call_.read(v, "v"));
  for (int i = 0; i < kRngState; ++i) {
    const nb::handle object = field(options, i);
    if (object.is_none()) continue;
    const auto role = static_cast<Role>(kBias + i);
    if (role == kOutAmax) {
      result(role, object, {"out_amax", DataType::kFloat32, {1}, {1}, Access::kElements});
    } else if (role == kQv) {
      keep(role, call_.read(object, "qv"));
    } else {
      keep(role, call_.read_elements(object, kOptionalArrayNames[i]));
    }
  }
  if (request_.options.dropout) read_rng_state(field(options, kRngState));
  if (!request_.score_program.empty()) read_score_arrays(field(options, kScoreArrays));
  check_all_is_used(request_);
  check_ranks(request_);
}

void AttentionCall::keep(Role role, Array&& array) {
  request_.arrays[role] = &arrays_[role].emplace(std::move(array));
}

void AttentionCall::read_rng_state(nb::handle rng_state) {
  if (rng_state.is_none()) {
    refuse_value("rng_state", rng_state, "an int64 array of a seed and an offset, for dropout");
  }
  Array state = call_.read_elements(rng_state, "rng_state");
  check_type_and_dims(state, DataType::kInt64, {2});
  state.dims[0] = 1;
  keep(kSeed, Array(state));
  state.data = static_cast<std::int64_t*>(state.data) + state.strides[0];
  keep(kOffset, std::move(state));
}

void AttentionCall::read_score_arrays(nb::handle arrays) {
  int role = kScoreArray;
  for (const nb::handle array : arrays) {
    if (role == kRoleCount) {
      throw Unsupported("score_mod reads more than " + std::to_string(kRoleCount - kScoreArray) +
                        " tensors, which is the most; each way of indexing one counts");
    }
    keep(static_cast<Role>(role++), call_.read_elements(array, "a tensor of score_mod"));
  }
}

ResultSpec AttentionCall::out_spec(const char* name) const {
  const Array& q = *request_.arrays[kQ];
  Shape dims = q.dims;
  dims.back() = request_.arrays[kV]->dims.back();
  const DataType usual = size_of(q.type) == 1 ? DataType::kBFloat16 : q.type;
  return {name, request_.options.output_type.value_or(usual), dims, dense_strides(dims, q.strides),
          Access::kRows};
}

ResultSpec AttentionCall::lse_spec(const char* name) const {
  const Array& q = *request_.arrays[kQ];
  const Axes axes = axes_of(request_, kQ);
  const Shape dims = offsets_of(request_, kQ) != nullptr
                         ? Shape{q.dims[axes.head], q.dims[axes.row]}
                         : Shape{q.dims[0], q.dims[axes.head], q.dims[axes.row]};
  const DataType type = q.type == DataType::kFloat64 ? DataType::kFloat64 : DataType::kFloat32;
  return {name, type, dims, row_major_strides(dims), Access::kElements};
}

void AttentionCall::input(Role role, nb::handle object, const ResultSpec& spec) {
  Array array = call_.read(object, spec.name);
  check_type_and_dims(array, spec.type, spec.dims);
  make_rows_readable(role, array);
  keep(role, std::move(array));
}

void AttentionCall::result(Role role, nb::handle given, const ResultSpec& spec) {
  keep(role, call_.result(given, spec));
  given_results_[role] = given;
}

void AttentionCall::follow_type_of(nb::handle out) {
  const bool is_half =
      size_of(call_.first().type) == 1 && call_.read(out, "out").type == DataType::kFloat16;
  request_.options.output_type = is_half ? std::optional(DataType::kFloat16) : std::nullopt;
}

void AttentionCall::follow_library_determinism() {
  request_.deterministic = request_.deterministic || call_.library_is_deterministic();
}

void AttentionCall::make_rows_readable(Role role, Array& array) {
  const auto mend = [&](const std::string& obstacle) {
    if (is_pool(request_, role)) {
      throw InvalidArgument(std::string(array.name) + " " + obstacle +
                            ". A pool of pages is never copied; allocate it contiguous");
    }
    call_.copy(array, obstacle);
  };
  const Access access = has_columns(role) ? Access::kRows : Access::kElements;
  if (const auto obstacle = layout_obstacle(array, access)) mend(*obstacle);
  // Offsets are measured in rows, and TMA cannot stand still between rows.
  const bool rows_must_advance =
      offsets_of(request_, role) != nullptr || array.device.kind == Device::Kind::kCuda;
  if (rows_must_advance && array.strides[axes_of(request_, role).row] == 0) {
    mend("has strides " + array.strides.text() + ", but that of its rows may not be 0");
  }
}

void AttentionCall::run(std::string_view operation, Pass pass) {
  make_rows_readable(kQ, call_.first());
  for (const Role role : {kK, kV, kQv}) {
    if (auto& array = arrays_[role]) make_rows_readable(role, *array);
  }
  const AttentionOptions& options = request_.options;
  PlanKey key(operation, request_.arrays);
  key.add(request_.heads_first, options.scale, options.causal, options.diagonal,
          options.window_left, options.window_right, options.softcap,
          options.dropout ? options.dropout->probability : 0.0, request_.deterministic,
          options.batch_invariant, request_.max_q_length, request_.score_program,
          options.output_type, options.simulate_nvfp4, request_.mask_block, options.silu_divisor);
  const auto describe = [&](Graph& graph) {
    Description description(request_, graph);
    pass(request_, graph, description);
    return description.tensors();
  };
  call_.run(operation, std::move(key), request_.arrays, engine_, describe, sm_margin_);
}

nb::object AttentionCall::finish(Role role) const {
  const Array* written = request_.arrays[role];
  return written != nullptr ? call_.finish(*written, given_results_[role]) : nb::none();
}

}  // namespace treadle::python::attention
