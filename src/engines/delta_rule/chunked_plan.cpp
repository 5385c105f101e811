#include "engines/delta_rule/chunked_plan.h"

#include <algorithm>

#include "engines/delta_rule/chunked_operands.h"
#include "engines/knobs.h"

namespace treadle::engines::chunked {
namespace {

using delta_rule::kChunk;

constexpr std::size_t kPartAlignment = 256;

// A cut runs about three times the products, and so pays only where most SMs would be idle. Each
// SM gets one warpgroup's work: on an H200, with 8 heads of 128 over 32768 tokens, twice the
// segments take a tenth longer. The host knows only a packed batch's mean length.
std::int64_t choose_segment_chunks(const graph::DeltaRule& problem, int sm_count) {
  constexpr std::int64_t kLeastSegments = 4;
  constexpr std::int64_t kLeastChunks = 16;
  if (problem.is_batch_invariant) return 0;
  const std::int64_t blocks =
      problem.sequences() * problem.value_heads() * tile::panel_count(problem.value_size());
  const std::int64_t chunks =
      tile::ceil_div(problem.k.dims[0] * problem.k.dims[1], problem.sequences() * kChunk);
  const std::int64_t segments = std::min(sm_count / blocks, chunks / kLeastChunks);
  return segments < kLeastSegments ? 0 : tile::ceil_div(chunks, segments);
}

class Allotter {
 public:
  explicit Allotter(void* start)
      : start_(reinterpret_cast<std::uintptr_t>(start)),
        next_(tile::round_up(start_, kPartAlignment)) {}

  template <class T = void>
  T* take(bool is_needed, std::int64_t count, std::size_t bytes_each) {
    if (!is_needed) return nullptr;
    const std::uintptr_t part = next_;
    next_ += tile::round_up(count * bytes_each, kPartAlignment);
    return reinterpret_cast<T*>(part);  // NOLINT(performance-no-int-to-ptr)
  }

  /// Enough for any start.
  [[nodiscard]] std::size_t bytes() const {
    return next_ - tile::round_up(start_, kPartAlignment) + kPartAlignment;
  }

 private:
  std::uintptr_t start_, next_;
};

}  // namespace

ChunkPlan ChunkPlan::of(const graph::DeltaRule& problem, const Variant& variant, bool is_backward,
                        int sm_count, Knobs& knobs) {
  std::int64_t segment_chunks = choose_segment_chunks(problem, sm_count);
  take_knob(knobs, "segment_chunks", segment_chunks, 0, delta_rule::kUncut / kChunk);
  const int span =
      segment_chunks == 0 ? delta_rule::kUncut : static_cast<int>(segment_chunks * kChunk);
  const delta_rule::Batch batch = batch_of(problem);
  return {.variant = variant,
          .is_backward = is_backward,
          .has_gate_sums = is_backward && (problem.a_log || problem.dt_bias),
          .value_heads = problem.value_heads(),
          .group = problem.value_heads() / problem.key_heads(),
          .sm_count = sm_count,
          .span = span,
          .chunks = batch.slots(kChunk) * problem.value_heads(),
          .segments = batch.slots(span) * problem.value_heads()};
}

Workspace ChunkPlan::workspace_at(void* start) const {
  using tile::u32;
  const delta_rule::Config& config = variant.config;
  const std::size_t keys = config.key_size;
  const std::size_t values = config.value_size;
  const std::size_t column = sizeof(tile::u16) * kChunk;
  Allotter parts(start);
  Workspace all = {};
  all.prepared = {
      .factors = parts.take<delta_rule::ScanFactors>(true, chunks, sizeof(delta_rule::ScanFactors)),
      .keys = parts.take(true, chunks, column * keys),
      .scores = parts.take(true, chunks, column * kChunk),
      .queries = parts.take(config.channel_decay, chunks, column * keys),
      .erasers = parts.take(config.channel_decay, chunks, column * keys),
      .values = parts.take(config.channel_write, chunks, column * values),
      .step_factors =
          parts.take<delta_rule::StepFactors>(is_backward, chunks, sizeof(delta_rule::StepFactors)),
      .inverse = parts.take<u32>(is_backward, chunks * delta_rule::kTriangleBlocks,
                                 delta_rule::kPackedBytes)};
  for (delta_rule::Saved* saved : {&all.forward, &all.reverse}) {
    *saved = {.states = parts.take<u32>(is_backward, chunks, sizeof(tile::u16) * keys * values),
              .residuals = parts.take<u32>(is_backward, chunks, column * values)};
  }
  const std::int64_t transition = std::int64_t{config.transition_columns()} * config.key_size;
  all.transitions = {.data = parts.take<float>(is_cut(), segments * transition, sizeof(float)),
                     .index = transition * value_heads,
                     .head = transition,
                     .channel = 1,
                     .column = config.key_size};
  all.gate_sums = parts.take<float>(
      has_gate_sums, chunks * delta_rule::kChunkBlocks * config.gate_sums(), sizeof(float));
  all.key_sums = parts.take<u32>(is_backward && config.is_portable, chunks / group,
                                 key_sum_bytes(config, delta_rule::planes_for(group)));
  all.bytes = parts.bytes();
  return all;
}

}  // namespace treadle::engines::chunked
