#include "engines/attention/ragged_tables.h"

#include <algorithm>
#include <utility>

#include "attention/page_table.h"
#include "engines/attention/batch_layout.h"
#include "engines/kernel_text.h"
#include "graph/attention_node.h"
#include "runtime/device.h"

namespace treadle::engines {
namespace {

using attention::i64;
using attention::kUnpackThreads;
using graph::AttentionProblem;

struct RaggedTable {
  graph::SequenceOperand cache;
  i64 pages;
};

/// The dense tables lie at the start of the workspace, and attention finds them under new ids.
class UnpackThenAttend final : public Executable {
 public:
  UnpackThenAttend(AttentionBuilder build, AttentionProblem problem, Device device,
                   const Knobs& knobs)
      : problem_(std::move(problem)) {
    for (const graph::OperandUse& use : graph::operands_of(problem_)) {
      first_id_ = std::max(first_id_, use.operand->id + 1);
    }
    for (graph::SequenceOperand* cache : {&problem_.k, &problem_.v}) {
      if (!cache->table_offsets) continue;
      const i64 pages = cache->page_table->dims[1];
      const int id = first_id_ + static_cast<int>(tables_.size());
      tables_.push_back({*cache, pages});
      cache->page_table = {id, DataType::kInt64, {problem_.batch(), pages}, {pages, 1}};
      cache->table_offsets.reset();
    }
    if (device.kind == Device::Kind::kCuda) {
      const int capability = runtime::device_facts(device.index).capability;
      kernel_ = &runtime::load_kernel(unpack_source(capability), 0, device.index);
    }
    attend_ = build(problem_, device, knobs);
  }

  [[nodiscard]] std::size_t workspace_bytes() const override {
    std::size_t bytes = attend_->workspace_bytes();
    for (const RaggedTable& table : tables_) bytes += bytes_of(table);
    return bytes;
  }

  [[nodiscard]] std::size_t spare_bytes() const override { return attend_->spare_bytes(); }
  [[nodiscard]] bool has_large_spare() const override { return attend_->has_large_spare(); }

  [[nodiscard]] int alignment(const graph::Operand& operand) const override {
    return attend_->alignment(operand);
  }

  [[nodiscard]] std::string details() const override { return attend_->details(); }

  void run(const Execution& execution) const override {
    // Kept between calls, so that they allocate nothing.
    thread_local std::vector<void*> addresses;
    addresses.assign(execution.addresses.begin(), execution.addresses.begin() + first_id_);
    char* space = static_cast<char*>(execution.workspace);
    for (const RaggedTable& table : tables_) {
      unpack(table, execution, space);
      addresses.push_back(space);
      space += bytes_of(table);
    }
    attend_->run({addresses, space, execution.stream, execution.spare});
  }

 private:
  [[nodiscard]] std::size_t bytes_of(const RaggedTable& table) const {
    return tile::round_up<std::size_t>(problem_.batch() * table.pages * sizeof(i64), 256);
  }

  void unpack(const RaggedTable& table, const Execution& execution, void* dense) const {
    const graph::Operand& packed = *table.cache.page_table;
    const attention::UnpackParameters parameters = {
        .packed = {execution.addresses[packed.id], 1, packed.type == DataType::kInt64},
        .rows = ragged_rows(*table.cache.table_offsets, packed.strides[1], execution),
        .kv_lengths = batch_layout(problem_, execution).kv_lengths,
        .dense = static_cast<i64*>(dense),
        .batch = problem_.batch(),
        .pages = table.pages,
        .page_size = table.cache.dims[2]};
    const i64 entries = parameters.batch * parameters.pages;
    if (kernel_ == nullptr) {
      for (i64 index = 0; index < entries; ++index) parameters.unpack(index);
      return;
    }
    constexpr i64 kMostBlocks = 1 << 16;
    const i64 blocks = std::min(tile::ceil_div<i64>(entries, kUnpackThreads), kMostBlocks);
    kernel_->launch({.blocks = static_cast<unsigned>(blocks), .threads = kUnpackThreads},
                    &parameters, execution.stream);
  }

  AttentionProblem problem_;
  int first_id_ = 0;
  std::vector<RaggedTable> tables_;
  /// Null on the CPU.
  const runtime::Kernel* kernel_ = nullptr;
  std::unique_ptr<Executable> attend_;
};

}  // namespace

std::unique_ptr<Executable> build_after_unpacking(AttentionBuilder build,
                                                  const AttentionProblem& problem, Device device,
                                                  const Knobs& knobs) {
  if (!problem.k.table_offsets && !problem.v.table_offsets) return build(problem, device, knobs);
  return std::make_unique<UnpackThenAttend>(build, problem, device, knobs);
}

runtime::KernelSource unpack_source(int capability) {
  return portable_source({.entry = "attention_unpack_page_table",
                          .header = "attention/page_table.cuh",
                          .name_space = "treadle::attention",
                          .parameter_type = "UnpackParameters",
                          .launch_bounds = "kUnpackThreads",
                          .body = "unpack_page_table(parameters);"},
                         capability);
}

}  // namespace treadle::engines
