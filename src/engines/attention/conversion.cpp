#include "engines/attention/conversion.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "engines/attention/batch_layout.h"
#include "engines/attention/cpu_rounding.h"
#include "engines/attention/sm90_common.h"
#include "engines/cpu/convert.h"
#include "engines/cpu/thread_pool.h"
#include "engines/kernel_text.h"
#include "graph/operands.h"
#include "runtime/device.h"
#include "support/text.h"

namespace treadle::engines {
namespace {

using attention::ConversionParameters;
using attention::i32;
using attention::i64;
using attention::kConversionThreads;
using attention::kPatchColumns;
using attention::kPatchRows;
using attention::Transform;
using attention::u32;
using graph::Operand;
using graph::SequenceOperand;

/// For a tensor with this many heads.
attention::Descale factor_of(const std::optional<Operand>& factor, i64 heads,
                             const Execution& execution) {
  if (!factor) return {};
  return {address_of<float>(factor, execution), factor->strides.front(), factor->strides.back(),
          tile::Divisor::of(static_cast<i32>(heads / factor->dims.back()))};
}

attention::IndexArray indices_of(const std::optional<Operand>& operand,
                                 const Execution& execution) {
  return operand ? index_array(*operand, execution) : attention::IndexArray{};
}

/// LSE and its terms have one column.
i64 columns_of(const Operand& tensor) { return tensor.dims.size() > 3 ? tensor.dims[3] : 1; }
i64 column_stride_of(const Operand& tensor) {
  return tensor.dims.size() > 3 ? tensor.strides[3] : 0;
}

bool lies_in_packs(const Operand& tensor) {
  const auto is_whole = [](i64 count) { return count % kPatchColumns == 0; };
  return is_whole(columns_of(tensor)) && column_stride_of(tensor) == 1 &&
         std::all_of(tensor.strides.begin(), tensor.strides.begin() + 3, is_whole);
}

int capability_of(Device device) { return runtime::device_facts(device.index).capability; }

class Preparation final : public Executable {
 public:
  Preparation(const Route& route, Device device) : route_(route) {
    if (device.kind == Device::Kind::kCuda) {
      kernel_ = &runtime::load_kernel(preparation_source(capability_of(device)), 0, device.index);
    }
  }

  void run(const Execution& execution) const override {
    const graph::AttentionProblem& given = route_.given.forward;
    attention::PreparationParameters p = {};
    p.is_backward = route_.backward.has_value();
    if (p.is_backward) {
      p.layout = backward_layout(route_.given, execution);
    } else {
      p.layout.forward = batch_layout(given, execution);
    }
    p.q_lengths = address_of<i32>(route_.q_lengths, execution);
    p.kv_lengths = address_of<i32>(route_.kv_lengths, execution);
    p.k_heads = 1;
    if (route_.score_descales) {
      p.k_heads = static_cast<i32>(given.k.dims[1]);
      p.score_descales = address_of<float>(route_.score_descales, execution);
      p.q_descale = factor_of(given.q_descale, p.k_heads, execution);
      p.k_descale = factor_of(given.k_descale, p.k_heads, execution);
    }
    for (std::size_t i = 0; i < route_.amaxes.size(); ++i) {
      p.amaxes[i] = static_cast<u32*>(execution.addresses[route_.amaxes[i].id]);
    }
    if (kernel_ == nullptr) {
      for (i64 item = 0; item < p.item_count(); ++item) p.prepare(item);
      return;
    }
    const i64 blocks = std::min<i64>(tile::ceil_div<i64>(p.item_count(), kConversionThreads), 1024);
    kernel_->launch({.blocks = static_cast<unsigned>(blocks), .threads = kConversionThreads}, &p,
                    execution.stream);
  }

 private:
  const Route& route_;
  /// Null on the CPU.
  const runtime::Kernel* kernel_ = nullptr;
};

/// What both devices share.
class Converter : public Executable {
 protected:
  /// The work is cut into about `tasks` parts.
  Converter(const Route& route, const Conversion& conversion, i64 tasks)
      : route_(route), conversion_(conversion) {
    const graph::AttentionProblem& given = route.given.forward;
    const i64 heads = conversion.from.dims[1];
    ConversionParameters& p = fixed_;
    p.from_column_stride = column_stride_of(conversion.from);
    if (conversion.to) p.to_column_stride = column_stride_of(*conversion.to);
    p.batch = static_cast<i32>(given.batch());
    p.extent = static_cast<i32>(conversion.has_key_rows ? given.kv_extent() : given.q_extent());
    p.columns = static_cast<i32>(columns_of(conversion.from));
    p.heads = tile::Divisor::of(static_cast<i32>(heads));
    p.pads = conversion.padding.has_value();
    p.fills_unused_rows = p.pads && (given.fill_unused_rows || route.given.fill_unused_rows);
    p.padding = conversion.padding.value_or(0);
    p.constant = conversion.constant;
    p.patches_in_row = tile::Divisor::of(tile::ceil_div(p.columns, kPatchColumns));
    p.tile_rows = kPatchRows * std::max(kConversionThreads / p.patches_in_row.value, 1);

    // Sequences of unknown length get more parts, as one of them may hold most of the rows.
    const i64 sequences = std::max(p.sequence_count(), 1);
    const i64 least = lengths() ? std::min<i64>(32, INT32_MAX / sequences) : 1;
    const i64 tiles = heads * std::max(tile::ceil_div(p.extent, p.tile_rows), 1);
    p.parts =
        tile::Divisor::of(static_cast<i32>(std::min(tiles, std::max(tasks / sequences, least))));
  }

  [[nodiscard]] const Conversion& conversion() const { return conversion_; }
  [[nodiscard]] i64 task_count() const { return i64{fixed_.sequence_count()} * fixed_.parts.value; }

  [[nodiscard]] ConversionParameters parameters(const Execution& execution) const {
    ConversionParameters p = fixed_;
    p.from = execution.addresses[conversion_.from.id];
    p.from_layout = row_layout(conversion_.from, execution);
    p.from_rows = cache_rows(conversion_.from, execution);
    if (const auto& to = conversion_.to) {
      p.to = execution.addresses[to->id];
      p.to_layout = row_layout(*to, execution);
    }
    p.lengths = indices_of(lengths(), execution);
    if (conversion_.has_key_rows) p.firsts = indices_of(route_.given.forward.kv_starts, execution);
    if (const auto& scales = conversion_.block_scales) {
      const auto& strides = scales->strides;
      p.block_scales = {static_cast<const tile::u8*>(execution.addresses[scales->id]),
                        strides[0],
                        strides[1],
                        strides[2],
                        strides[3],
                        strides.size() == 5};
    }
    for (std::size_t i = 0; i < conversion_.factors.size(); ++i) {
      p.factors[i] = factor_of(conversion_.factors[i], p.heads.value, execution);
    }
    p.scale = address_of<float>(conversion_.scale, execution);
    p.amax = address_of<u32>(conversion_.amax, execution);
    return p;
  }

 private:
  [[nodiscard]] const std::optional<Operand>& lengths() const {
    return conversion_.has_key_rows ? route_.kv_lengths : route_.q_lengths;
  }

  const Route& route_;
  const Conversion& conversion_;
  ConversionParameters fixed_ = {};
};

class CudaConverter final : public Converter {
 public:
  CudaConverter(const Route& route, const Conversion& conversion, Device device)
      : Converter(route, conversion, i64{16} * runtime::device_facts(device.index).sm_count),
        packed_(lies_in_packs(conversion.from) &&
                (!conversion.to || lies_in_packs(*conversion.to))) {
    const attention::ConversionConfig config = {
        .from = sm90::scalar_of(conversion.from.type),
        .to = conversion.to ? sm90::scalar_of(conversion.to->type) : attention::Scalar::kNone,
        .transform = conversion.transform,
        .packed = packed_};
    kernel_ =
        &runtime::load_kernel(conversion_source(config, capability_of(device)), 0, device.index);
  }

  [[nodiscard]] int alignment(const Operand& operand) const override {
    const bool is_moved = operand.id == conversion().from.id ||
                          (conversion().to && operand.id == conversion().to->id);
    return size_of(operand.type) * (packed_ && is_moved ? kPatchColumns : 1);
  }

  void run(const Execution& execution) const override {
    if (task_count() == 0) return;
    ConversionParameters p = parameters(execution);
    // As the attention kernels do.
    if (conversion().from.dims.size() > 3)
      p.from_layout.low_bits = p.to_layout.low_bits = kPatchColumns - 1;
    kernel_->launch({.blocks = static_cast<unsigned>(task_count()), .threads = kConversionThreads},
                    &p, execution.stream);
  }

 private:
  bool packed_;
  const runtime::Kernel* kernel_;
};

class CpuConverter final : public Converter {
 public:
  CpuConverter(const Route& route, const Conversion& conversion, int threads)
      : Converter(route, conversion, i64{4} * threads), threads_(threads) {
    cpu::reserve_threads(threads);
  }

  void run(const Execution& execution) const override {
    const ConversionParameters p = parameters(execution);
    cpu::parallel_for(task_count(), threads_, [&](i64 task, int /*worker*/) {
      const auto sequence = static_cast<i32>(task / p.parts.value);
      const attention::ConvertedRows rows = p.rows_of(sequence);
      const i64 lines = i64{rows.written - rows.first} * p.heads.value;
      const i64 share = tile::ceil_div<i64>(lines, p.parts.value);
      const i64 begin = task % p.parts.value * share;
      u32 amax = 0;
      for (i64 line = begin; line < std::min(begin + share, lines); ++line) {
        for (i32 column = 0; column < p.columns; column += kRun) {
          const Place place = {sequence, static_cast<i32>(line % p.heads.value),
                               rows.first + static_cast<i32>(line / p.heads.value), column};
          amax = std::max(amax, convert_run(p, rows, place));
        }
      }
      if (p.amax != nullptr) cpu::raise_amax(p.amax, amax);
    });
  }

 private:
  /// Columns converted at a time.
  static constexpr i32 kRun = 128;
  using Run = std::array<float, kRun>;

  struct Place {
    i32 sequence, head, row, column;
  };

  /// Returns the bits of its amax.
  [[nodiscard]] u32 convert_run(const ConversionParameters& p, const attention::ConvertedRows& rows,
                                Place at) const {
    const i32 count = std::min(kRun, p.columns - at.column);
    Run run;
    run.fill(p.padding);
    u32 amax = 0;
    if (at.row < rows.end) {
      const i64 first = rows.from_start + p.from_rows.offset(at.sequence, at.head, at.row) +
                        at.column * p.from_column_stride;
      cpu::read({const_cast<void*>(p.from), conversion().from.type, first, p.from_column_stride},
                count, run.data());
      transform(p, at, count, run);
      const float factor = p.factor(at.sequence, at.head);
      const float scale = p.scale != nullptr ? *p.scale : 1;
      for (i32 i = 0; i < count; ++i) {
        amax = std::max(amax, cpu::magnitude_bits(run[i] * factor));
        run[i] *= factor * scale;
      }
    }
    if (const auto& to = conversion().to) {
      const i64 first =
          rows.to_start + p.to_layout.offset(at.head, at.row) + at.column * p.to_column_stride;
      store(run, count, {p.to, to->type, first, p.to_column_stride});
    }
    return amax;
  }

  void transform(const ConversionParameters& p, Place at, i32 count, Run& run) const {
    const Transform kind = conversion().transform;
    if (kind == Transform::kRoundToNvfp4) {
      cpu::round_row_to_nvfp4(run.data(), 0, count);
    } else if (kind == Transform::kReciprocal) {
      for (i32 i = 0; i < count; ++i) run[i] = run[i] == 0 ? 0 : 1 / run[i];
    } else if (kind != Transform::kNone) {
      for (i32 i = 0; i < count; ++i) {
        run[i] *= p.block_scales.at(kind == Transform::kScaleRowBlocks, at.sequence, at.head,
                                    at.row, at.column + i);
      }
    }
  }

  static void store(const Run& run, i32 count, const cpu::Elements& to) {
    if (!graph::is_float8(to.type)) return cpu::write(run.data(), count, to);
    auto* bytes = static_cast<tile::u8*>(to.base) + to.first;
    for (i32 i = 0; i < count; ++i) bytes[i * to.stride] = cpu::narrow_to_float8(to.type, run[i]);
  }

  int threads_;
};

KernelText kernel_text(const char* entry, const char* parameter_type, std::string body) {
  return {.entry = entry,
          .header = "attention/conversion.cuh",
          .name_space = "treadle::attention",
          .parameter_type = parameter_type,
          .launch_bounds = "kConversionThreads",
          .body = std::move(body)};
}

}  // namespace

std::unique_ptr<Executable> build_preparation(const Route& route, Device device) {
  return std::make_unique<Preparation>(route, device);
}

std::unique_ptr<Executable> build_conversion(const Route& route, const Conversion& conversion,
                                             Device device) {
  if (device.kind == Device::Kind::kCuda)
    return std::make_unique<CudaConverter>(route, conversion, device);
  return std::make_unique<CpuConverter>(route, conversion, cpu::default_thread_count());
}

runtime::KernelSource preparation_source(int capability) {
  return portable_source(kernel_text("attention_prepare_conversions", "PreparationParameters",
                                     "prepare_conversions(parameters);"),
                         capability);
}

runtime::KernelSource conversion_source(const attention::ConversionConfig& config, int capability) {
  const std::string fields =
      FieldList()
          .add("from", sm90::text_of(config.from))
          .add("to", sm90::text_of(config.to))
          .add("transform", support::concat("Transform{", static_cast<int>(config.transform), "}"))
          .add("packed", config.packed)
          .text();
  return portable_source(
      kernel_text("attention_convert_rows", "ConversionParameters",
                  "RowConverter<ConversionConfig" + fields + ">(parameters).run();"),
      capability);
}

}  // namespace treadle::engines
