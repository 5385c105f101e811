// The sm80 backward kernels, through the real compiler. See shipped.h.
#include <gtest/gtest.h>

#include "engines/attention/sm80_backward_config.h"
#include "shipped.h"

namespace treadle::engines::sm80 {
namespace {

using graph::AttentionBackwardProblem;

/// Holds only what the choice of kernels reads.
AttentionBackwardProblem backward_of(int qk_size, int v_size, DataType type = DataType::kBFloat16) {
  AttentionBackwardProblem problem;
  graph::AttentionProblem& forward = problem.forward;
  forward.q.type = forward.k.type = type;
  forward.q.dims = forward.k.dims = {2, 8, 4096, qk_size};
  forward.v.dims = {2, 8, 4096, v_size};
  forward.scale = 1;
  return problem;
}

runtime::DeviceFacts gpu(int capability) {
  return {"", capability, 100, (capability == 80 ? 163 : capability == 90 ? 227 : 99) << 10};
}

void check(const AttentionBackwardProblem& problem, int capability) {
  Knobs none;
  for (const BackwardConfig& pass : choose_backward_passes(problem, gpu(capability), none)) {
    const runtime::KernelSource source = backward_kernel(pass, capability).source;
    shipped::expect_no_faults(source.architecture + source.text, source);
  }
}

TEST(ShippedBackwardSm80, EveryHeadSizeHasTilesThatFit) {
  for (const int capability : {80, 89, 90}) {
    for (int qk_size = 8; qk_size <= 576; qk_size += 8) {
      for (int v_size = 8; v_size <= 512; v_size += 56) {
        AttentionBackwardProblem problem = backward_of(qk_size, v_size);
        problem.forward.dropout.emplace();
        problem.deterministic = true;
        Knobs none;
        for (const BackwardConfig& pass : choose_backward_passes(problem, gpu(capability), none)) {
          ASSERT_GE(blocks_per_sm(pass, gpu(capability)), 1) << qk_size << ' ' << v_size;
          ASSERT_LE(pass.rows, pass.piece_rows * pass.warps) << qk_size << ' ' << v_size;
        }
      }
    }
  }
}

TEST(ShippedBackwardSm80, CompilesWithoutFaults) {
  check(backward_of(128, 128), 80);
  if (!shipped::wants_more_kernels()) return;
  for (const int capability : {80, 89, 90, 120}) {
    for (const int size : {64, 128, 256, 512}) check(backward_of(size, size), capability);
    check(backward_of(192, 128), capability);
    check(backward_of(64, 64, DataType::kFloat32), capability);
    AttentionBackwardProblem problem = backward_of(128, 128);
    problem.forward.kv_lengths.emplace();
    problem.deterministic = true;
    check(problem, capability);
    problem.forward.dropout.emplace();
    problem.forward.softcap = 30;
    problem.forward.bias.emplace().type = DataType::kBFloat16;
    check(problem, capability);
  }
}

}  // namespace
}  // namespace treadle::engines::sm80
