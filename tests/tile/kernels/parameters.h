// The parameter of every test kernel. The harness puts this file before each kernel's text.
#pragma once

#include "tile/scalars.h"
#include "tile/tensor_map.h"

namespace treadle::tile {

enum class Action {
  // tma.cuh
  kLoad,
  kLoadOnce,
  kMulticast,
  kStore,
  kStoreAdd,
  // warp.cuh
  kShuffleAndVote,
  kWarpSum,
  kWarpMaximum,
  kAtomics,
  kAccumulate,
  kMaximum,
  kStoreIf,
  kRound,
  kWidenFloat8,
  kRoundToFloat8,
  kPickBytes,
  kWorkOnPairs,
  kArithmetic,
  kLoadMatrices,
  kStoreMatrices,
  kTransposeMatrices,
  kMma,
  kMmaTf32,
  kMmaBytes,
  kCopyInGroups,
  kCopyToBarrier,
  // barriers.cuh
  kNamedBarriers,
  kMbarrierPhases,
  kMbarrierSleep,
  kCluster,
  // stores.cuh
  kStoreScaled,
  kStoreScaledRows,
  kStoreShared,
};

/// A wgmma operand in shared memory. Addresses count from the start of that memory.
struct Operand {
  static constexpr int kSteps = 4;

  u64 descriptors[kSteps];
  bool transposed;
};

struct Parameters {
  TensorMap maps[4];
  const void* inputs[2];
  void* outputs[2];
  Action action;
  int count;
  int at[5];
  bool bfloat16;
  bool a_in_registers;
  int width;
  Operand a;
  Operand b;
};

}  // namespace treadle::tile
