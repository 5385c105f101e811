#include "engines/attention/sm90_common.h"

#include <algorithm>
#include <bit>
#include <numbers>
#include <numeric>

#include "engines/attention/batch_layout.h"
#include "engines/kernel_text.h"
#include "support/text.h"
#include "treadle/error.h"

namespace treadle::engines::sm90 {

using attention::Scalar;
using graph::AttentionProblem;

namespace {

std::string function_text(const attention::FunctionConfig& config) {
  return FieldList()
      .add("present", config.present)
      .add("is_complete", config.is_complete)
      .add("is_placed", config.is_placed)
      .add("tensor_axes", config.tensor_axes)
      .add("reads_matrix", config.reads_matrix)
      .add("kept", support::concat("Kept{", static_cast<int>(config.kept), "}"))
      .add("has_finite_slope", config.has_finite_slope)
      .text();
}

}  // namespace

Scalar scalar_of(DataType type) {
  switch (type) {
    case DataType::kBool:
      return Scalar::kBool;
    case DataType::kFloat16:
      return Scalar::kFloat16;
    case DataType::kBFloat16:
      return Scalar::kBFloat16;
    case DataType::kFloat32:
      return Scalar::kFloat32;
    case DataType::kFloat64:
      return Scalar::kFloat64;
    case DataType::kFloat8E4M3:
      return Scalar::kFloat8E4M3;
    case DataType::kFloat8E5M2:
      return Scalar::kFloat8E5M2;
    default:
      return Scalar::kNone;
  }
}

attention::Rounding rounding_of(std::optional<DataType> type) {
  using enum attention::Rounding;
  if (!type) return kNone;
  return type == DataType::kFloat8E4M3 ? kE4M3 : type == DataType::kFloat8E5M2 ? kE5M2 : kNvfp4;
}

int sharing_heads(const AttentionProblem& problem) {
  return static_cast<int>(problem.sharing_heads());
}

int pack_shift(const AttentionProblem& problem) {
  const auto sharing_descale = problem.q_descale ? problem.heads() / problem.q_descale->dims[1] : 0;
  // A warp's 16 rows hold whole tokens.
  return std::countr_zero(static_cast<unsigned>(sharing_heads(problem) | sharing_descale) | 16);
}

bool is_ragged(const AttentionProblem& problem) {
  return problem.q.ragged || problem.k.ragged || problem.v.ragged || problem.output.ragged ||
         (problem.lse && problem.lse->ragged);
}

bool is_paged(const AttentionProblem& problem) {
  return problem.k.page_table || problem.v.page_table;
}

bool has_cache_options(const AttentionProblem& problem) {
  return is_paged(problem) || problem.kv_starts || attention::is_float8(scalar_of(problem.k.type));
}

bool has_device_lengths(const AttentionProblem& problem) {
  return problem.q_lengths || problem.kv_lengths || is_ragged(problem);
}

bool has_narrow_blocks(const AttentionProblem& problem) {
  return problem.mask && problem.mask->block_size % (2 * attention::kCell) != 0;
}

int shared_bytes_for(int blocks_per_sm) {
  // The driver keeps 1 KB for each block.
  return (kSharedBytes + 1024) / blocks_per_sm - 1024;
}

void require_cell_blocks(attention::MaskForm form, int block) {
  if (form == attention::MaskForm::kNone || 2 * attention::kCell % block == 0) return;
  throw InvalidArgument(support::concat("the knobs give a block of ", block,
                                        "; under a mask plan it must divide 128"));
}

attention::Loader choose_loader(const AttentionProblem& problem) {
  using attention::Loader;
  if (!is_paged(problem)) return Loader::kBlocks;
  const auto whole_swizzles = [](const graph::SequenceOperand& cache) {
    return !cache.page_table || cache.dims[2] % 8 == 0;
  };
  // Boxes would move the blocks of keys under a window, and so change the bits.
  const bool fixed_blocks = problem.batch_invariant && problem.window_left;
  return whole_swizzles(problem.k) && whole_swizzles(problem.v) && !problem.kv_starts &&
                 !fixed_blocks
             ? Loader::kPages
             : Loader::kRows;
}

int rows_within_pages(const AttentionProblem& problem, std::int64_t rows) {
  for (const auto* cache : {&problem.k, &problem.v}) {
    if (cache->page_table) rows = std::gcd(rows, cache->dims[2]);
  }
  return static_cast<int>(rows);
}

attention::ScoreConfig score_config(const AttentionProblem& problem,
                                    const attention::FunctionConfig& function) {
  return {.element = scalar_of(problem.q.type),
          .cache = scalar_of(problem.k.type),
          .bias = problem.bias ? scalar_of(problem.bias->type) : Scalar::kNone,
          .softcap = problem.softcap.has_value(),
          .alibi = problem.alibi_slopes.has_value(),
          .dropout = problem.dropout.has_value(),
          .positive_scale = static_cast<float>(problem.scale) > 0 || problem.silu_divisor,
          .function = function,
          .rounding = {rounding_of(problem.weight_rounding), {}, false},
          .silu = problem.silu_divisor.has_value()};
}

std::string text_of(Scalar type) { return support::concat("Scalar{", static_cast<int>(type), "}"); }

std::string text_of(attention::Loader loader) {
  return support::concat("Loader{", static_cast<int>(loader), "}");
}

std::string text_of(attention::MaskForm form) {
  return support::concat("MaskForm{", static_cast<int>(form), "}");
}

std::string text_of(const attention::ScoreConfig& config) {
  FieldList fields;
  fields.add("element", text_of(config.element))
      .add("cache", text_of(config.cache))
      .add("bias", text_of(config.bias))
      .add("softcap", config.softcap)
      .add("alibi", config.alibi)
      .add("dropout", config.dropout)
      .add("positive_scale", config.positive_scale);
  if (config.function.present) fields.add("function", function_text(config.function));
  if (const auto& rounding = config.rounding; rounding.any()) {
    fields.add("rounding",
               support::concat("{Rounding{", static_cast<int>(rounding.weights), "}, Rounding{",
                               static_cast<int>(rounding.score_gradients), "}, ",
                               rounding.measures ? "true}" : "false}"));
  }
  if (config.silu) fields.add("silu", true);
  return fields.text();
}

void set_scale(attention::ScoreParameters& score, double scale, bool scales_early) {
  score.scale = static_cast<float>(scale);
  score.to_log2 = static_cast<float>((scales_early ? 1 : scale) * std::numbers::log2e);
}

attention::Band band_of(const AttentionProblem& problem, bool by_keys) {
  const auto side = [](std::optional<std::int64_t> keys) {
    return static_cast<int>(
        std::min<std::int64_t>(keys.value_or(attention::kUnbounded), attention::kUnbounded));
  };
  return {.left = side(by_keys ? problem.window_right : problem.window_left),
          .right = side(by_keys ? problem.window_left : problem.window_right),
          .bottom_right = problem.diagonal == Diagonal::kBottomRight};
}

attention::Descale descale_of(const std::optional<graph::Operand>& descale,
                              std::int64_t query_heads, const Execution& execution) {
  if (!descale) return {};
  return {static_cast<const float*>(execution.addresses[descale->id]), descale->strides[0],
          descale->strides[1], tile::Divisor::of(static_cast<int>(query_heads))};
}

attention::ScoreParameters score_parameters(const AttentionProblem& problem,
                                            const Execution& execution, bool by_keys) {
  attention::ScoreParameters score = {};
  score.before_cap = static_cast<float>(problem.scale / problem.softcap.value_or(1));
  set_scale(score, problem.softcap.value_or(problem.scale),
            score_config(problem, {}).scales_early());
  if (problem.silu_divisor) {
    score.before_cap = static_cast<float>(problem.scale / 2);
    score.scale = static_cast<float>(1 / *problem.silu_divisor);
  }
  score.heads = static_cast<int>(problem.heads());
  if (const auto& bias = problem.bias) {
    const void* const data = execution.addresses[bias->id];
    const auto& strides = bias->strides;
    const std::int64_t row = strides[by_keys ? 3 : 2];
    const std::int64_t column = strides[by_keys ? 2 : 3];
    const auto first = reinterpret_cast<std::intptr_t>(data) / size_of(bias->type);
    const std::int64_t starts = first | strides[0] | strides[1];
    score.bias = {.data = data,
                  .batch_stride = strides[0],
                  .head_stride = strides[1],
                  .row_stride = row,
                  .column_stride = column,
                  .paired = column == 1 && (starts | row) % 2 == 0,
                  .paired_rows = row == 1 && column != 0 && (starts | column) % 2 == 0,
                  .in_eights = column == 1 && row != 0 && (starts | row) % 8 == 0};
  }
  if (const auto& slopes = problem.alibi_slopes) {
    score.alibi_slopes = {execution.addresses[slopes->id], slopes->strides[0], slopes->strides[1],
                          scalar_of(slopes->type)};
  }
  if (const auto& sinks = problem.sinks) {
    score.sinks = {execution.addresses[sinks->id], 0, sinks->strides[0], scalar_of(sinks->type)};
  }
  if (problem.dropout) score.dropout = dropout_parameters(*problem.dropout, execution);
  if (problem.k_descale || problem.v_descale) {
    score.k_descale = descale_of(problem.k_descale, problem.heads() / problem.k.dims[1], execution);
    score.v_descale = descale_of(problem.v_descale, problem.heads() / problem.v.dims[1], execution);
  }
  return score;
}

attention::BatchLayout aligned_layout(const AttentionProblem& problem, const Execution& execution) {
  attention::BatchLayout layout = batch_layout(problem, execution);
  for (auto* rows : {&layout.q, &layout.k, &layout.v, &layout.output})
    rows->low_bits = size_of(problem.q.type) == 4 ? 3 : 7;
  if (size_of(problem.q.type) == 1) layout.q.low_bits = 15;
  if (size_of(problem.k.type) == 1) layout.k.low_bits = layout.v.low_bits = 15;
  return layout;
}

attention::BackwardLayout aligned_layout(const graph::AttentionBackwardProblem& problem,
                                         const Execution& execution) {
  attention::BackwardLayout layout = backward_layout(problem, execution);
  for (auto* rows :
       {&layout.forward.q, &layout.forward.k, &layout.forward.v, &layout.forward.output,
        &layout.output_gradient, &layout.q_gradient, &layout.k_gradient, &layout.v_gradient}) {
    rows->low_bits = 16 / size_of(problem.forward.q.type) - 1;
  }
  return layout;
}

graph::SequenceOperand in_16_bit_columns(graph::SequenceOperand tensor) {
  if (size_of(tensor.type) != 1) return tensor;
  tensor.type = DataType::kFloat16;
  tensor.dims[3] /= 2;
  for (int dim = 0; dim < 3; ++dim) tensor.strides[dim] /= 2;
  return tensor;
}

attention::TensorRows rows_of(const graph::Operand& tensor, int box_rows) {
  return {tensor.strides[1], {tensor.strides[2], box_rows}};
}

int section_rows(const AttentionProblem& problem, std::int64_t l2_bytes) {
  const bool uneven =
      problem.mask || (problem.window_right && problem.window_left.value_or(INT32_MAX) > 1024);
  return uneven ? static_cast<int>(l2_bytes / 3 / (2 * (problem.qk_size() + problem.v_size()))) : 0;
}

bool is_padded(const AttentionProblem& problem) { return problem.kv_lengths && !problem.k.ragged; }

void bind_lengths(attention::IndexArray (&lengths)[2], const AttentionProblem& problem,
                  const Execution& execution, bool by_keys) {
  if (problem.q_lengths) lengths[by_keys ? 1 : 0] = index_array(*problem.q_lengths, execution);
  if (problem.kv_lengths) lengths[by_keys ? 0 : 1] = index_array(*problem.kv_lengths, execution);
}

AttentionProblem without_lengths(AttentionProblem problem) {
  problem.q_lengths = problem.kv_lengths = std::nullopt;
  return problem;
}

int alignment_of(const AttentionProblem& problem, const graph::Operand& operand) {
  const bool tiled = operand.id == problem.q.id || operand.id == problem.k.id ||
                     operand.id == problem.v.id || operand.id == problem.output.id ||
                     (problem.qv && operand.id == problem.qv->id);
  return tiled ? 16 : size_of(operand.type);
}

const void* map_base(const graph::SequenceOperand& tensor, const Execution& execution,
                     const void* spare) {
  const bool empty = tensor.dims[2] == 0 || execution.addresses[tensor.id] == nullptr;
  return empty ? spare : execution.addresses[tensor.id];
}

void require_resources(int shared_bytes, int tile_registers, int consumers) {
  if (shared_bytes > kSharedBytes) {
    throw InvalidArgument(support::concat("the knobs need ", shared_bytes,
                                          " bytes of shared memory, of ", kSharedBytes,
                                          "; use a smaller block or fewer stages"));
  }
  if (tile_registers > (consumers < 3 ? 208 : 136)) {
    throw InvalidArgument(support::concat("the knobs need ", tile_registers,
                                          " registers for tiles alone; use a smaller block"));
  }
}

}  // namespace treadle::engines::sm90
