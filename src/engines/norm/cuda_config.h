// Chooses how a block holds the rows of a chain.
#pragma once

#include <optional>
#include <string>

#include "codegen/row_chain.h"
#include "engines/norm/cuda_program.h"
#include "engines/norm/rows.h"
#include "norm/parameters.h"
#include "runtime/kernel.h"

namespace treadle::engines {

class ChainKernel {
 public:
  /// Takes its own knobs out of `knobs`. `shared_limit` is the most that a block may have.
  ChainKernel(const codegen::RowChain& chain, int shared_limit, Knobs& knobs);

  /// `capability` is 90 for compute capability 9.0.
  [[nodiscard]] runtime::KernelRequest request(const codegen::RowChain& chain,
                                               int capability) const;

  ChainRows rows;
  /// Why the kernel cannot run the chain. If it is set, what follows means nothing.
  std::optional<std::string> obstacle;
  ChainProgram program;
  norm::Config config = {};
  /// That must fit an SM.
  int resident_blocks = 1;

 private:
  /// Whether a weight changes between some rows, as in an adaptive norm.
  [[nodiscard]] bool has_moving_weights() const;
  void share_rows(int carried_limit, Knobs& knobs);
  void place_inputs(int shared_limit, Knobs& knobs);
  /// Sets the offsets and the size of a slot.
  void stage_inputs();

  /// An estimate of what a thread needs.
  [[nodiscard]] int registers() const;
  [[nodiscard]] int shared_bytes() const;

  int inputs_ = 0;
  /// For one running total of each carried output.
  int carried_registers_ = 0;
};

}  // namespace treadle::engines
