#include "engines/cpu/evaluator.h"

#include <algorithm>

namespace treadle::engines::cpu {

using codegen::Op;
using codegen::Term;

const BatchKernels& batch_kernels([[maybe_unused]] int vector_bytes) {
#ifdef __x86_64__
  if (vector_bytes >= 32) return kAvx2Batches;
#endif
  return kBaselineBatches;
}

void read_access(const codegen::Access& access, BatchReader reader,
                 std::span<void* const> addresses, std::int64_t offset, std::int64_t stride,
                 int count, std::byte* to) {
  if (access.source != codegen::Access::Source::kPosition) {
    reader(static_cast<std::byte*>(addresses[access.id]) + offset * size_of(access.type), stride,
           count, to);
    return;
  }
  with_held_type(access.type, [&]<class T>(T) {
    for (int k = 0; k < count; ++k) {
      const std::int64_t position = offset + k * stride;
      reinterpret_cast<T*>(to)[k] = static_cast<T>(position);
    }
  });
}

Evaluator::Evaluator(const codegen::Expression& expression, const BatchKernels& kernels,
                     int elements)
    : batch_bytes_(elements * sizeof(double)) {
  const std::vector<Term>& terms = expression.terms();
  const std::vector<int> needed = expression.reach(expression.results());
  // The term after which a batch is free again. Inputs, constants and results keep theirs.
  std::vector<int> last_use(terms.size(), -1);
  for (const int index : needed) {
    for (const int argument : terms[index].arguments) {
      if (argument >= 0 && terms[argument].arguments[0] >= 0) last_use[argument] = index;
    }
  }
  for (const int result : expression.results()) last_use[result] = -1;
  for (const Term& term : terms) {
    if (term.op == Op::kInput) batches_ = std::max<std::size_t>(batches_, term.detail + 1);
  }

  std::vector<std::size_t> places(terms.size());
  std::vector<std::size_t> spare;
  for (const int index : needed) {
    const Term& term = terms[index];
    if (term.op == Op::kInput) {
      places[index] = term.detail * batch_bytes_;
      continue;
    }
    if (spare.empty() || term.op == Op::kConstant) spare.push_back(batches_++ * batch_bytes_);
    places[index] = spare.back();
    spare.pop_back();
    if (term.op == Op::kConstant) {
      constants_.push_back({term, places[index]});
      continue;
    }
    const DataType type = graph::held_as(terms[term.arguments[0]].type);
    Instruction instruction = {kernels.operation(term, type), places[index], {}};
    for (std::size_t i = 0; i < term.arguments.size() && term.arguments[i] >= 0; ++i) {
      const int argument = term.arguments[i];
      instruction.arguments[i] = places[argument];
      if (last_use[argument] != index) continue;
      spare.push_back(places[argument]);
      last_use[argument] = -1;
    }
    instructions_.push_back(instruction);
  }
  for (const int result : expression.results()) results_.push_back(places[result]);
}

void Evaluator::prepare(std::byte* scratch) const {
  for (const Constant& constant : constants_) {
    with_held_type(constant.term.type, [&]<class T>(T) {
      std::fill_n(reinterpret_cast<T*>(scratch + constant.place), batch_bytes_ / sizeof(double),
                  static_cast<T>(constant.term.constant()));
    });
  }
}

void Evaluator::run(std::byte* scratch, int count) const {
  for (const auto& [operation, result, arguments] : instructions_) {
    operation(scratch + result, scratch + arguments[0], scratch + arguments[1],
              scratch + arguments[2], count);
  }
}

}  // namespace treadle::engines::cpu
