#include "engines/attention/cpu_host.h"

#include <utility>

#include "engines/attention/batch_layout.h"
#include "engines/cpu/matmul.h"
#include "engines/cpu/target.h"
#include "engines/mask_plan/engines.h"
#include "treadle/error.h"

namespace treadle::engines::cpu {
namespace {

using graph::AttentionProblem;
using std::int64_t;

constexpr int kWidestVectorBytes = 64;

const AttentionKernels* kernels_of([[maybe_unused]] int vector_bytes) {
#ifdef __x86_64__
  if (vector_bytes == 64) return &kAvx512Attention;
  if (vector_bytes == 32) return &kAvx2Attention;
#endif
  return &kBaselineAttention;
}

/// Gives each thread at least a few microseconds of work, which is what calling on it costs.
int useful_threads(const AttentionProblem& problem, int threads) {
  constexpr double kProductsPerThread = 1 << 17;
  constexpr int64_t kRowOverheadInKeys = 16;
  const double products = static_cast<double>(problem.batch() * problem.heads()) *
                          static_cast<double>(problem.q_extent()) *
                          static_cast<double>(problem.kv_extent() + kRowOverheadInKeys) *
                          static_cast<double>(problem.qk_size() + problem.v_size());
  return static_cast<int>(std::clamp<double>(products / kProductsPerThread, 1, threads));
}

}  // namespace

Settings choose_settings(const AttentionProblem& problem, const Knobs& knobs) {
  int threads = 0;
  int vector_bytes = widest_vector_bytes();
  for (const auto& [name, value] : knobs) {
    const std::string given = "cpu attention: knob \"" + name + "\" = " + std::to_string(value);
    if (name == "threads") {
      if (value < 1 || value > kMostThreads) {
        throw InvalidArgument(given + " is out of range; use 1 to " + std::to_string(kMostThreads));
      }
      threads = static_cast<int>(value);
    } else if (name == "vector_bytes") {
      const int widest = widest_vector_bytes();
      if ((value != 16 && value != 32 && value != 64) || value > widest) {
        throw InvalidArgument(given +
                              " is out of range; this processor takes a power of two from " +
                              "16 to " + std::to_string(widest));
      }
      vector_bytes = static_cast<int>(value);
    } else {
      throw InvalidArgument(given + " is unknown; the knobs are threads and vector_bytes");
    }
  }
  if (threads == 0) threads = default_thread_count();
  return {useful_threads(problem, threads), kernels_of(vector_bytes), &batch_kernels(vector_bytes)};
}

int head_group(const AttentionProblem& problem) {
  if (problem.heads() == 0) return 1;
  return static_cast<int>(problem.sharing_heads());
}

AttentionCall attention_call(const AttentionProblem& problem, const Execution& execution,
                             std::span<const PlacedEvaluator> score_function) {
  AttentionCall call = {problem,
                        execution.addresses,
                        {},
                        cache_rows(problem.k, execution),
                        cache_rows(problem.v, execution),
                        score_function};
  if (problem.dropout) call.dropout = dropout_parameters(*problem.dropout, execution);
  if (problem.mask) call.mask_form = mask_form(*problem.mask);
  call.mask = planned_mask(problem, execution);
  return call;
}

Workers::Workers(const AttentionProblem& problem, int threads)
    : threads_(threads),
      element_bytes_(problem.q.type == DataType::kFloat64 ? 8 : 4),
      table_bytes_((problem.batch() + 3) * sizeof(int64_t)) {
  reserve_threads(threads);
}

int64_t Workers::whole_vectors(int64_t elements) const {
  return tile::round_up<int64_t>(elements, kWidestVectorBytes / element_bytes_);
}

int64_t Workers::whole_panels(int64_t elements) const {
  return tile::round_up<int64_t>(elements, kWidestPanelBytes / element_bytes_);
}

int64_t Workers::take(int64_t elements) { return std::exchange(elements_, elements_ + elements); }

std::vector<PlacedEvaluator> Workers::place_score_function(const AttentionProblem& problem,
                                                           const Settings& settings,
                                                           bool with_gradient) {
  std::vector<PlacedEvaluator> parts;
  const auto place = [&](codegen::ScorePart part) {
    ScoreEvaluator evaluator(problem, part, *settings.batches, kBlockKeys);
    const int64_t first = take(static_cast<int64_t>(evaluator.scratch_bytes()) / element_bytes_);
    parts.push_back({std::move(evaluator), first * element_bytes_});
  };
  if (problem.score_function) place(codegen::ScorePart::kResult);
  if (problem.score_function && with_gradient) place(codegen::ScorePart::kGradient);
  return parts;
}

std::size_t Workers::workspace_bytes() const {
  return table_bytes_ + kWidestVectorBytes +
         (threads_ * elements_ + shared_elements_) * element_bytes_;
}

std::byte* Workers::shared(void* workspace, int64_t element) const {
  return scratch(workspace, threads_) + element * element_bytes_;
}

std::byte* Workers::scratch(void* workspace, int worker) const {
  std::byte* const start = static_cast<std::byte*>(workspace) + table_bytes_;
  const std::size_t gap = -reinterpret_cast<std::uintptr_t>(start) % kWidestVectorBytes;
  return start + gap + worker * elements_ * element_bytes_;
}

}  // namespace treadle::engines::cpu
