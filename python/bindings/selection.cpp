// Top-k, scores of keys and selected attention, as `treadle._core` offers them.
#include "selection.h"

#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "arguments.h"
#include "array_table.h"
#include "graph/arithmetic_types.h"
#include "support/text.h"

namespace treadle::python {
namespace {

using std::int64_t;
using support::refuse;

int64_t to_count(nb::handle value, const char* name, int64_t least) {
  const std::optional<int64_t> count = to_optional_integer(value, name);
  if (!count || *count < least || *count >= 1 << 30) {
    refuse_value(name, value, support::concat("an integer from ", least, " to 2^30 - 1"));
  }
  return *count;
}

/// Returns the values and the indices.
nb::list top_k(nb::handle given_scores, nb::handle given_k, nb::handle given_lengths) {
  const int64_t k = to_count(given_k, "k", 1);
  Call call(given_scores, "scores", nb::none());
  ArrayTable table(call);
  const Slot scores = table.read(given_scores, "scores");
  const Slot lengths = table.read(given_lengths, "lengths");
  if (scores->rank() == 0) refuse_shape(*scores.array, "(..., n)");
  const Shape rows(scores->dims.begin(), scores->rank() - 1);
  if (lengths && lengths->dims != rows) refuse_shape(*lengths.array, rows.text());
  Shape dims = scores->dims;
  dims.back() = k;
  const Slot values = table.allocate("values", scores->type, dims);
  const Slot indices = table.allocate("indices", DataType::kInt32, dims);
  call.run("top_k", {"top_k", table.arrays()}, table.arrays(), nb::none(), [&](Graph& graph) {
    SlotTensors tensors(graph, table);
    std::optional<Tensor> counts = tensors.optional_input(lengths);
    if (counts && rows.rank() != 1) counts = graph.reshape(*counts, {rows.product()});
    const TopK chosen = graph.top_k(tensors.rows(scores), k, counts);
    tensors.output(values, chosen.values);
    tensors.output(indices, chosen.indices);
    return std::move(tensors).finish();
  });
  return table.results();
}

/// Returns the sum of each of `branches` (..., D) times its column of `gates` (..., branches).
/// Given that sum's gradient, it returns those of the branches and of the gates.
nb::list gated_sum(nb::handle given_gates, const nb::list& branches, nb::handle given_gradient) {
  using enum Pointwise;
  Call call(given_gates, "gates", nb::none());
  ArrayTable table(call);
  const Slot gates = table.read(given_gates, "gates");
  const Slot gradient = table.read(given_gradient, "the gradient");
  std::vector<Slot> parts;
  std::vector<Slot> results;
  for (const nb::handle branch : branches) {
    const Slot part = parts.emplace_back(table.read(branch, "a branch"));
    if (gradient || results.empty())
      results.push_back(table.allocate("a sum", part->type, part->dims));
  }
  const Slot gate_gradient = table.allocate("grad_gates", gates->type, gates->dims, bool{gradient});
  call.run("gated_sum", {"gated_sum", table.arrays()}, table.arrays(), nb::none(),
           [&](Graph& graph) {
             SlotTensors tensors(graph, table);
             std::vector<Tensor> terms;
             for (int i = 0; i < std::ssize(parts); ++i) {
               std::vector<Slice> column(gates->rank() - 1);
               column.push_back({i, i + 1});
               const Tensor gate = graph.slice(tensors.input(gates), column);
               Tensor term = graph.pointwise(
                   kMul, {tensors.input(parts[i]), gradient ? tensors.input(gradient) : gate});
               if (gradient) {
                 tensors.output(results[i], graph.pointwise(kMul, {tensors.input(gradient), gate},
                                                            {parts[i]->type}));
                 term = graph.reduce(Reduction::kSum, term, {-1}, gates->type);
               } else if (i > 0) {
                 term = graph.pointwise(kAdd, {terms.back(), term});
               }
               terms.push_back(term);
             }
             if (gradient) {
               tensors.output(gate_gradient, graph.concatenate(terms, -1));
             } else {
               tensors.output(results.at(0),
                              graph.pointwise(kIdentity, {terms.back()}, {results[0]->type}));
             }
             return std::move(tensors).finish();
           });
  return table.results();
}

/// The fields of `treadle._selection.Request`, whose arrays come first.
enum Field {
  kQ,
  kK,
  kV,
  kWeights,
  kLse,
  kQDescale,
  kKDescale,
  kIndices,
  kOut,
  kGradient,
  kPositions,
  kKvLengths,
  kQOffsets,
  kKvOffsets,
  kForm,
  kCausal,
  kRatio,
  kScale,
  kMaxKvLength,
  kBlock,
  kTopK,
  kReservedFirst,
  kReservedLast,
  kDeterministic,
  kFieldCount,
};
using Request = std::array<nb::object, kFieldCount>;
constexpr int kInputs = kForm;
constexpr int kMostResults = 3;
constexpr std::array<const char*, kInputs> kNames = {
    "q",       "k",   "v",        "weights",     "lse",        "q_descale", "k_descale",
    "indices", "out", "gradient", "q_positions", "kv_lengths", "q_offsets", "kv_offsets"};

enum Form { kScores, kTopKeys, kScoresBackward, kAttention, kAttentionBackward };
constexpr std::array<const char*, 5> kOperations = {"key_scores", "top_keys", "key_scores_backward",
                                                    "selected_attention",
                                                    "selected_attention_backward"};

Shape with_axis(const Shape& shape, int axis, int64_t value) {
  std::vector<int64_t> values = shape.vector();
  values.insert(values.begin() + axis, value);
  return {values.data(), shape.rank() + 1};
}

/// The caller leaves out the batch of packed sequences, and may leave out the one head of K. The
/// graph's tensors have both.
class SelectionCall {
 public:
  SelectionCall(const Request& request, nb::tuple given_results)
      : call_(request[kQ], "q", nb::none()),
        given_results_(std::move(given_results)),
        form_(static_cast<Form>(to_choice(
            request[kForm], "form",
            {kOperations[0], kOperations[1], kOperations[2], kOperations[3], kOperations[4]}))),
        causal_(to_bool(request[kCausal], "causal")),
        ratio_(to_count(request[kRatio], "ratio", 1)),
        scale_(to_optional_number(request[kScale], "scale")),
        block_(to_count(request[kBlock], is_attention() ? "block_size" : "pool", 1)),
        top_k_(to_count(request[kTopK], "top_k", form_ == kTopKeys ? 1 : 0)),
        reserved_{to_count(request[kReservedFirst], "reserved[0]", 0),
                  to_count(request[kReservedLast], "reserved[1]", 0)},
        deterministic_(to_bool(request[kDeterministic], "deterministic")) {
    if (!request[kMaxKvLength].is_none()) {
      max_kv_length_ = to_count(request[kMaxKvLength], "max_kv_length", 0);
    }
    if (form_ == kScoresBackward || form_ == kAttentionBackward) {
      deterministic_ = deterministic_ || call_.library_is_deterministic();
    }
    for (int field = 0; field < kInputs; ++field) read(field, request[field]);
    check_ranks();
    allocate_results();
  }

  nb::list run() {
    PlanKey key(kOperations[form_], arrays_);
    key.add(causal_, ratio_, scale_, max_kv_length_, block_, top_k_, reserved_.first,
            reserved_.last, deterministic_);
    call_.run(kOperations[form_], std::move(key), arrays_, nb::none(), [this](Graph& graph) {
      for (int field = 0; field < kInputs; ++field) {
        if (has(field)) tensors_[field] = graph.input(spec_of(field));
      }
      int place = kInputs;
      for (const Tensor result : describe(graph)) {
        graph.output(tensors_[place] = result, {spec_of(place).strides, {}, arrays_[place]->name});
        ++place;
      }
      return tensors_;
    });
    nb::list results;
    for (int i = 0; i < results_; ++i) {
      results.append(call_.finish(*arrays_[kInputs + i], given_result(i)));
    }
    return results;
  }

 private:
  [[nodiscard]] bool is_attention() const { return form_ >= kAttention; }
  [[nodiscard]] bool has(int place) const { return arrays_[place] != nullptr; }
  [[nodiscard]] const Array& operator[](Field field) const {
    if (!has(field)) refuse(kNames[field], " is None, but must be an array");
    return *arrays_[field];
  }
  [[nodiscard]] nb::object given_result(int i) const {
    return i < static_cast<int>(given_results_.size()) ? nb::object(given_results_[i]) : nb::none();
  }

  void read(int field, nb::handle object) {
    if (object.is_none()) return;
    const char* const name = field == kIndices && is_attention() ? "blocks" : kNames[field];
    Array array = field == kQ ? call_.first() : call_.read(object, name);
    const bool has_rows = field <= kV || field == kOut || field == kGradient;
    call_.make_readable(array, has_rows && array.rank() > 0 ? Access::kRows : Access::kElements);
    arrays_[field] = &kept_[field].emplace(std::move(array));
    is_by_group_[field] = field == kK || field == kV || field == kKDescale || field == kIndices ||
                          (field == kGradient && !is_attention());
  }

  void check_ranks() {
    const Array& q = (*this)[kQ];
    const Array& k = (*this)[kK];
    if (q.rank() != (has(kQOffsets) ? 3 : 4))
      refuse_shape(q, "(B, Sq, H, D), or (T, H, D) with offsets");
    has_groups_ = k.rank() == q.rank();
    if (!has_groups_ && k.rank() != q.rank() - 1) {
      refuse_shape(k, has(kQOffsets) ? "(Tk, G, D) or (Tk, D)" : "(B, Sk, G, D) or (B, Sk, D)");
    }
    for (int field = kV; field < kPositions; ++field) {
      if (!has(field)) continue;
      const bool has_columns = field == kV || field >= kIndices;
      const int rank = (is_by_group_[field] ? k : q).rank() - (has_columns ? 0 : 1);
      if (arrays_[field]->rank() != rank) {
        refuse_shape(*arrays_[field], support::concat("of ", rank, " dims, to go with q and k"));
      }
    }
  }

  void allocate(const char* name, DataType type, const Shape& dims, bool is_by_group,
                Access access = Access::kRows) {
    const int place = kInputs + results_;
    arrays_[place] = &kept_[place].emplace(call_.result(
        given_result(results_++), {name, type, dims, row_major_strides(dims), access}));
    is_by_group_[place] = is_by_group;
  }

  void allocate_gradient(const char* name, Field of) {
    allocate(name, (*this)[of].type, (*this)[of].dims, is_by_group_[of],
             of == kWeights ? Access::kElements : Access::kRows);
  }

  void allocate_results() {
    const Array& q = (*this)[kQ];
    const Array& k = (*this)[kK];
    const DataType wide = graph::held_as(q.type);
    const int row_axis = q.rank() - 3;
    const auto by_group = [&](int64_t columns) {
      Shape dims(q.dims.begin(), row_axis + 1);
      if (has_groups_) dims = with_axis(dims, dims.rank(), k.dims[row_axis + 1]);
      return with_axis(dims, dims.rank(), columns);
    };
    if (form_ == kScores) {
      const int64_t pools = (max_kv_length_.value_or(k.dims[row_axis]) + block_ - 1) / block_;
      allocate("scores", wide, by_group(has(kIndices) ? (*this)[kIndices].dims.back() : pools),
               true, Access::kElements);
    } else if (form_ == kTopKeys) {
      allocate("values", wide, by_group(top_k_), true, Access::kElements);
      allocate("indices", DataType::kInt32, by_group(top_k_), true, Access::kElements);
    } else if (form_ == kAttention) {
      const Shape rows(q.dims.begin(), q.rank() - 1);
      allocate("out", q.type, with_axis(rows, rows.rank(), (*this)[kV].dims.back()), false);
      allocate("lse", wide, rows, false, Access::kElements);
    } else {
      allocate_gradient("grad_q", kQ);
      allocate_gradient("grad_k", kK);
      is_attention() ? allocate_gradient("grad_v", kV)
                     : allocate_gradient("grad_weights", kWeights);
    }
  }

  [[nodiscard]] TensorSpec spec_of(int place) const {
    TensorSpec spec = arrays_[place]->spec();
    if (place >= kPositions && place < kInputs) return spec;
    const auto insert_axis = [&spec](int axis) {
      spec.dims.insert(spec.dims.begin() + axis, 1);
      spec.strides.insert(spec.strides.begin() + axis, 0);
    };
    if (has(kQOffsets)) insert_axis(0);
    if (is_by_group_[place] && !has_groups_) insert_axis(2);
    return spec;
  }

  /// The results, in the order that they were allocated.
  std::vector<Tensor> describe(Graph& graph) const {
    const auto given = [this](Field field) {
      return has(field) ? std::optional(tensors_[field]) : std::nullopt;
    };
    const auto needed = [this](Field field) { return (void)(*this)[field], tensors_[field]; };
    const VisibleKeys visible = {causal_,           ratio_,           given(kPositions),
                                 given(kKvLengths), given(kQOffsets), given(kKvOffsets)};
    if (is_attention()) {
      const SelectedAttentionInputs inputs = {needed(kQ), needed(kK), needed(kV), needed(kIndices)};
      const SelectedAttentionOptions options = {visible, block_, scale_};
      if (form_ == kAttention) {
        const auto [output, lse] = graph.selected_attention(inputs, options);
        return {output, lse};
      }
      const auto [q, k, v] = graph.selected_attention_backward(
          inputs, {needed(kOut), needed(kLse)}, needed(kGradient), options, deterministic_);
      return {q, k, v};
    }
    const KeyScoreInputs inputs = {needed(kQ),       needed(kK),       given(kWeights), given(kLse),
                                   given(kQDescale), given(kKDescale), given(kIndices)};
    const double scale = has(kLse) ? 1 / std::sqrt((*this)[kQ].dims.back()) : 1;
    const KeyScoreOptions options = {visible, scale_.value_or(scale), max_kv_length_, block_};
    if (form_ == kScores) return {graph.key_scores(inputs, options)};
    if (form_ == kTopKeys) {
      const auto [indices, values] = graph.top_keys(inputs, top_k_, options, reserved_);
      return {values, indices};
    }
    const auto [q, k, weights] =
        graph.key_scores_backward(inputs, needed(kGradient), options, deterministic_);
    return {q, k, weights};
  }

  Call call_;
  nb::tuple given_results_;
  Form form_;
  bool causal_;
  int64_t ratio_;
  std::optional<double> scale_;
  std::optional<int64_t> max_kv_length_;
  int64_t block_, top_k_;
  ReservedScores reserved_;
  bool deterministic_;
  bool has_groups_ = false;
  int results_ = 0;
  std::array<std::optional<Array>, kInputs + kMostResults> kept_;
  std::array<const Array*, kInputs + kMostResults> arrays_ = {};
  std::array<bool, kInputs + kMostResults> is_by_group_ = {};
  std::vector<Tensor> tensors_ = std::vector<Tensor>(kInputs + kMostResults);
};

/// `results` has the arrays, or None, to which the first of them are written.
nb::list selection(const nb::tuple& fields, const nb::tuple& results) {
  Request request;
  for (std::size_t i = 0; i < request.size(); ++i) request[i] = fields[i];
  return SelectionCall(request, results).run();
}

}  // namespace

void bind_selection(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("top_k", &top_k, any, any, any);
  module.def("gated_sum", &gated_sum, any, any, any);
  module.def("selection", &selection, any, any);
}

}  // namespace treadle::python
