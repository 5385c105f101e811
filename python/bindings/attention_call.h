// What the forward and backward passes of attention share: their inputs and options.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "call.h"
#include "graph/attention.h"
#include "treadle/attention.h"
#include "treadle/graph.h"

namespace treadle::python::attention {

enum Role : std::uint8_t {
  kQ,
  kK,
  kV,
  kBias,
  kSinks,
  kAlibiSlopes,
  kQLengths,
  kKvLengths,
  kQOffsets,
  kKvOffsets,
  kPageTable,
  kVPageTable,
  kKvStarts,
  kKDescale,
  kVDescale,
  kQDescale,
  kQv,
  kOutScale,
  kOutAmax,
  kMaskByQueries,
  kMaskByKeys,
  kMaskIntervals,
  kMaskBits,
  kSeed,
  kOffset,
  kOut,
  kLse,
  kGradOut,
  kGradLse,
  kGradQ,
  kGradK,
  kGradV,
  kGradBias,
  kGradSinks,
  /// The first of those that a score function reads.
  kScoreArray,
  kRoleCount = kScoreArray + graph::kMostScoreTensors
};

/// Everything the graph depends on.
struct Request {
  std::array<const Array*, kRoleCount> arrays = {};
  bool heads_first = false;
  /// Without its tensors.
  AttentionOptions options;
  bool deterministic = false;
  std::optional<std::int64_t> max_q_length;
  std::int64_t mask_block = 0;
  /// Empty if there is no score function.
  std::string_view score_program = {};
};

/// Adds a request's arrays to a graph, with their dims in the graph's order.
class Description {
 public:
  /// Adds the inputs that both passes have.
  Description(const Request& request, Graph& graph);

  [[nodiscard]] const AttentionOptions& options() const { return options_; }
  [[nodiscard]] const std::vector<Tensor>& tensors() const { return tensors_; }
  Tensor operator[](Role role) const { return tensors_[role]; }

  Tensor input(Role role);
  std::optional<Tensor> optional_input(Role role);
  /// Does nothing if the request has no array in this role.
  void output(Role role, Tensor result);

 private:
  [[nodiscard]] TensorSpec spec(Role role) const;
  [[nodiscard]] std::array<std::int64_t, 4> score_extents() const;
  /// Sets one of the two, by the type of the array in this role.
  void add_descale(Role role, Role of, std::optional<Tensor>& descale,
                   std::optional<BlockScales>& block_scales);

  const Request& request_;
  Graph& graph_;
  AttentionOptions options_;
  std::vector<Tensor> tensors_ = std::vector<Tensor>(kRoleCount);
};

/// `torch::is_plain_call` for the arrays of a forward call whose q is a PyTorch tensor.
bool is_plain_torch_call(nb::handle q, nb::handle k, nb::handle v, const nb::tuple& options);

/// One call of either pass. It holds the arrays that its request points to.
class AttentionCall {
 public:
  /// `options` has the fields of `treadle._options.Options`.
  AttentionCall(nb::handle q, nb::handle k, nb::handle v, const nb::tuple& options,
                nb::handle stream);
  AttentionCall(const AttentionCall&) = delete;
  AttentionCall& operator=(const AttentionCall&) = delete;

  [[nodiscard]] const Request& request() const { return request_; }
  [[nodiscard]] ResultSpec out_spec(const char* name) const;
  [[nodiscard]] ResultSpec lse_spec(const char* name) const;

  /// Reads an input that must have the type and dims of `spec`.
  void input(Role role, nb::handle object, const ResultSpec& spec);
  /// Checks `given`, or allocates the result if that is None.
  void result(Role role, nb::handle given, const ResultSpec& spec);
  /// With an FP8 q, the backward pass's results are float16 if `out` is.
  void follow_type_of(nb::handle out);
  /// Makes the call deterministic if the library of q has been told to be so.
  void follow_library_determinism();

  using Pass = void (*)(const Request&, Graph&, Description&);
  /// Inputs are copied only now, since results take their dimension order from the originals.
  void run(std::string_view operation, Pass pass);
  /// What to return for a result, after `run`. None if there is none in this role.
  [[nodiscard]] nb::object finish(Role role) const;

 private:
  void keep(Role role, Array&& array);
  void read_rng_state(nb::handle rng_state);
  void read_score_arrays(nb::handle arrays);
  void make_rows_readable(Role role, Array& array);

  Call call_;
  Request request_;
  nb::handle engine_;
  std::int64_t sm_margin_;
  std::array<std::optional<Array>, kRoleCount> arrays_;
  std::array<nb::handle, kRoleCount> given_results_;
};

}  // namespace treadle::python::attention
