// The attention kernels with a score function. See shipped.h.
#include <elf.h>
#include <gtest/gtest.h>

#include <cstring>
#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "engines/attention/sm90_backward_config.h"
#include "engines/attention/sm90_config.h"
#include "engines/attention/sm90_decode_config.h"
#include "shipped.h"
#include "support/text.h"

namespace treadle::engines::sm90 {
namespace {

using enum Pointwise;
using support::concat;
using Kind = graph::ScoreStep::Kind;

constexpr std::int64_t kHeads = 8;
constexpr std::int64_t kRows = 4096;

/// Writes a program. A value is the number of its step.
struct Writer {
  graph::ScoreProgram program;
  int score = add({Kind::kScore});

  int add(const graph::ScoreStep& step) {
    program.steps.push_back(step);
    return program.result = static_cast<int>(program.steps.size()) - 1;
  }
  int operator()(Pointwise operation, const std::vector<int>& arguments) {
    return add({.kind = Kind::kCall, .operation = operation, .arguments = arguments});
  }
  int constant(double value) {
    return add({.kind = Kind::kConstant, .constant = value, .options = {DataType::kFloat32}});
  }
  int position(int axis) {
    return add({.kind = Kind::kPosition, .number = axis, .options = {DataType::kInt32}});
  }
  int host_scalar() {
    program.host_scalars.push_back({});
    return add({Kind::kHostScalar, static_cast<int>(program.host_scalars.size()) - 1});
  }
  int tensor(DataType type, const std::vector<std::int64_t>& strides) {
    program.tensors.push_back({0, type, {}, strides});
    return add({Kind::kTensor, static_cast<int>(program.tensors.size()) - 1});
  }
  int masked(int value, int mask) {
    return (*this)(kSelect, {value, constant(-std::numeric_limits<double>::infinity()), mask});
  }
  int capped(int cap) {
    return (*this)(kMul, {cap, (*this)(kTanh, {(*this)(kDiv, {score, cap})})});
  }
  int alibi() {
    const int distance = (*this)(kAbs, {(*this)(kSub, {position(2), position(3)})});
    return (*this)(kMul, {tensor(DataType::kFloat32, {0, 1, 0, 0}), distance});
  }
  int same_document() {
    return (*this)(kEqual, {tensor(DataType::kInt32, {kRows, 0, 1, 0}),
                            tensor(DataType::kInt32, {kRows, 0, 0, 1})});
  }
};

// As cuDNN's samples write it: the cap is a host scalar, and the gradient is given.
void write_host_cap(Writer& w) {
  const int cap = w.host_scalar();
  const int gradient = w(kTanhBackward, {w.add({Kind::kGradient}), w(kDiv, {w.score, cap})});
  w.program.gradient = gradient;
  w.capped(cap);
}

void write_mixed(Writer& w) {
  const int bias = w.tensor(DataType::kBFloat16, {0, kRows * kRows, kRows, 1});
  w.masked(w(kAdd, {w(kSub, {w.capped(w.constant(30)), w.alibi()}), bias}), w.same_document());
}

void write_clipped(Writer& w) {
  w.program.gradient = w(kMin, {w.add({Kind::kGradient}), w(kCos, {w.score})});
  w(kAdd, {w(kSin, {w.score}), w(kSqrt, {w.position(3)})});
}

struct Variant {
  std::string name;
  std::function<void(Writer&)> write;
  /// The head size of the quick sample, if it is in that.
  int size = 0;
};

// NOLINTNEXTLINE(readability-identifier-naming)
void PrintTo(const Variant& variant, std::ostream* out) { *out << variant.name; }

std::vector<Variant> variants() {
  std::vector<Variant> all = {
      {"Mixed", write_mixed, 128},
      {"Clipped", write_clipped},
      {"Cap", [](Writer& w) { w.capped(w.constant(30)); }},
      {"HostCap", write_host_cap},
      {"Mask",
       [](Writer& w) {
         w.masked(w.score, w(kLessEqual, {w.position(3), w.position(2)}));
       }},
      {"Documents", [](Writer& w) { w.masked(w.score, w.same_document()); }},
      {"Alibi", [](Writer& w) {
         w(kSub, {w.score, w.alibi()});
       }}};
  if (!shipped::wants_more_kernels())
    std::erase_if(all, [](const Variant& v) { return v.size == 0; });
  return all;
}

/// Holds only what the choice of kernels reads.
graph::AttentionBackwardProblem problem_of(const std::function<void(Writer&)>& write, DataType type,
                                           int size) {
  graph::AttentionBackwardProblem problem;
  graph::AttentionProblem& forward = problem.forward;
  forward.q.type = forward.k.type = type;
  forward.q.dims = forward.k.dims = forward.v.dims = {2, kHeads, kRows, size};
  forward.scale = 0.125;
  Writer writer;
  write(writer);
  forward.score_function = writer.program;
  return problem;
}

runtime::KernelSource forward_source(const graph::AttentionProblem& problem) {
  Knobs none;
  return forward_kernel(choose_config(problem, none), {problem, ScoreFunction::Pass::kForward})
      .source;
}

/// Forward, the backward passes, and decode.
std::vector<runtime::KernelSource> sources_of(graph::AttentionBackwardProblem problem) {
  Knobs none;
  std::vector sources = {forward_source(problem.forward)};
  for (const attention::BackwardConfig& pass : choose_passes(problem, none)) {
    sources.push_back(pass_kernel(pass, {problem.forward, ScoreFunction::Pass::kBackward}).source);
  }
  problem.forward.q.dims[2] = 1;
  const DecodeLayout layout = choose_decode_layout(problem.forward, 132, none);
  sources.push_back(
      decode_kernels(layout, {problem.forward, ScoreFunction::Pass::kForward})[0].source);
  return sources;
}

class ShippedScoreFunctions : public testing::TestWithParam<Variant> {};

TEST_P(ShippedScoreFunctions, CompileWithoutFaults) {
  const auto& [name, write, quick_size] = GetParam();
  for (const int size :
       shipped::wants_more_kernels() ? std::vector{64, 128, 256} : std::vector{quick_size}) {
    for (const auto& source : sources_of(problem_of(write, DataType::kBFloat16, size))) {
      shipped::expect_no_faults(concat(name, " D=", size, ' ', source.entry), source);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Sm90, ShippedScoreFunctions, testing::ValuesIn(variants()),
                         testing::PrintToStringParamName());

std::size_t instruction_bytes(const graph::AttentionProblem& problem) {
  const std::string cubin = shipped::compiled(forward_source(problem)).cubin;
  Elf64_Ehdr file;
  std::memcpy(&file, cubin.data(), sizeof(file));
  std::size_t bytes = 0;
  for (std::size_t i = 0; i < file.e_shnum; ++i) {
    Elf64_Shdr section;
    std::memcpy(&section, cubin.data() + file.e_shoff + i * sizeof(section), sizeof(section));
    if ((section.sh_flags & SHF_EXECINSTR) != 0) bytes += section.sh_size;
  }
  return bytes;
}

// One more instruction for each score would add about 5%.
TEST(ShippedScoreFunction, ACapTakesAsManyInstructionsAsTheBuiltInOne) {
  graph::AttentionProblem problem = problem_of(write_host_cap, DataType::kBFloat16, 128).forward;
  const auto written = static_cast<double>(instruction_bytes(problem));
  problem.score_function.reset();
  problem.softcap = 30;
  EXPECT_NEAR(written / static_cast<double>(instruction_bytes(problem)), 1, 0.01);
}

}  // namespace
}  // namespace treadle::engines::sm90
