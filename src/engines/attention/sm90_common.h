// What the forward and backward engines for Hopper both derive from a problem.
#pragma once

#include <algorithm>
#include <string>

#include "attention/backward_sequence.h"
#include "attention/band.h"
#include "attention/cache_rows.h"
#include "attention/mask_plan.h"
#include "attention/score_parameters.h"
#include "attention/tensor_rows.h"
#include "attention/tile_order.h"
#include "engines/engine.h"
#include "graph/attention.h"

namespace treadle::engines::sm90 {

inline constexpr int kSharedBytes = 227 * 1024;

attention::Scalar scalar_of(DataType type);
attention::Rounding rounding_of(std::optional<DataType> type);

/// Query heads in a row that read the same K, V and mask plan.
int sharing_heads(const graph::AttentionProblem& problem);
/// Log2 of how many of those share a tile of queries.
int pack_shift(const graph::AttentionProblem& problem);

bool is_ragged(const graph::AttentionProblem& problem);
bool is_paged(const graph::AttentionProblem& problem);
/// Pages, left padding or FP8.
bool has_cache_options(const graph::AttentionProblem& problem);
bool has_device_lengths(const graph::AttentionProblem& problem);

/// Whether a mask plan has blocks that a tile of 128 would straddle.
bool has_narrow_blocks(const graph::AttentionProblem& problem);
/// What each may have.
int shared_bytes_for(int blocks_per_sm);
/// Throws InvalidArgument if a plan cannot be walked in blocks of this many columns.
void require_cell_blocks(attention::MaskForm form, int block);

attention::Loader choose_loader(const graph::AttentionProblem& problem);
/// The greatest divisor of `rows` that divides every page.
int rows_within_pages(const graph::AttentionProblem& problem, std::int64_t rows);

attention::ScoreConfig score_config(const graph::AttentionProblem& problem,
                                    const attention::FunctionConfig& function);
std::string text_of(attention::Scalar type);
std::string text_of(attention::Loader loader);
std::string text_of(attention::MaskForm form);
std::string text_of(const attention::ScoreConfig& config);

/// `scale` is what scores lack after the cap or the score function.
void set_scale(attention::ScoreParameters& score, double scale, bool scales_early);

/// `query_heads` share each of its values.
attention::Descale descale_of(const std::optional<graph::Operand>& descale,
                              std::int64_t query_heads, const Execution& execution);

/// With `by_keys`, these two have keys as rows and queries as columns.
attention::Band band_of(const graph::AttentionProblem& problem, bool by_keys = false);
attention::ScoreParameters score_parameters(const graph::AttentionProblem& problem,
                                            const Execution& execution, bool by_keys = false);

/// Like `batch_layout` and `backward_layout`, with the 16-bit tensors' starts rounded to 16 bytes.
attention::BatchLayout aligned_layout(const graph::AttentionProblem& problem,
                                      const Execution& execution);
attention::BackwardLayout aligned_layout(const graph::AttentionBackwardProblem& problem,
                                         const Execution& execution);

/// A tensor map counts in 16 bits, so it holds FP8 in pairs.
graph::SequenceOperand in_16_bit_columns(graph::SequenceOperand tensor);

attention::TensorRows rows_of(const graph::Operand& tensor, int box_rows = 0);

/// The `section_rows` of a TileShape. Tiles of equal cost gain nothing from mixing heads.
int section_rows(const graph::AttentionProblem& problem, std::int64_t l2_bytes);

/// The `Executable::alignment` of a forward pass.
int alignment_of(const graph::AttentionProblem& problem, const graph::Operand& operand);

/// The base for a tensor map. An empty tensor has no row in bounds, but needs memory that exists.
const void* map_base(const graph::SequenceOperand& tensor, const Execution& execution,
                     const void* spare);

/// A function that applies a change to `config` only if the result `fits`, and says whether it did.
template <class Config, class Fits>
auto changer_of(Config& config, Fits fits) {
  return [&config, fits](auto change) {
    Config changed = config;
    change(changed);
    const bool fitting = fits(changed);
    if (fitting) config = changed;
    return fitting;
  };
}

/// Throws InvalidArgument if a kernel with these needs cannot be built.
void require_resources(int shared_bytes, int tile_registers, int consumers);

/// Whether the keys' lengths are on the device, and nothing but their extent bounds them.
bool is_padded(const graph::AttentionProblem& problem);
/// The lengths of `TileOrder`, for a padded batch without a table.
void bind_lengths(attention::IndexArray (&lengths)[2], const graph::AttentionProblem& problem,
                  const Execution& execution, bool by_keys = false);
/// The problem with every sequence at its full extent.
graph::AttentionProblem without_lengths(graph::AttentionProblem problem);

/// Completes `order` for a batch of up to `rows` rows each, and returns how many of `most` blocks
/// have work.
template <class Description>
unsigned share_out(attention::TileOrder<Description>& order, std::int64_t batch, std::int64_t rows,
                   std::int64_t most) {
  // The unused rows of a packed buffer are not bounded by its sequences' extent.
  if (order.table.count > batch) return most;
  const std::int64_t tiles = tile::ceil_div<std::int64_t>(rows, order.shape.tokens);
  const auto blocks = static_cast<unsigned>(std::min(most, batch * order.shape.units * tiles));
  if (order.table.count == 0 && blocks > 0) {
    order.fixed = attention::FixedOrder::of(order.shape, static_cast<int>(batch),
                                            static_cast<int>(rows), blocks);
  }
  return blocks;
}

template <class Description>
std::size_t table_bytes(int sequences) {
  return 16 +
         tile::round_up<std::size_t>(sequences * sizeof(attention::TableEntry<Description>), 16);
}

/// `memory` is aligned to 16 bytes and holds `table_bytes`.
template <class Description>
void place_table(attention::SequenceTable<Description>& table, void* memory) {
  table.claimed_tiles = static_cast<int*>(memory);
  table.entries = reinterpret_cast<attention::TableEntry<Description>*>(table.claimed_tiles + 4);
}

}  // namespace treadle::engines::sm90
