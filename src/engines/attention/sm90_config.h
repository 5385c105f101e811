// Which forward kernel serves a problem. No length enters the choice, so none causes a compile.
#pragma once

#include "attention/forward_config.h"
#include "engines/attention/sm90_score_function.h"
#include "graph/attention.h"
#include "runtime/kernel.h"
#include "treadle/plan.h"

namespace treadle::engines::sm90 {

/// Whether a kernel must first read the sequences' places on the device.
bool needs_table(const graph::AttentionProblem& problem);

attention::Loader forward_loader(const graph::AttentionProblem& problem);

/// Applies and removes the knobs it knows. Throws InvalidArgument if no such kernel can be built.
attention::ForwardConfig choose_config(const graph::AttentionProblem& problem, Knobs& knobs);

/// Rows in a box of `Loader::kPages`. It divides the page sizes and the block of keys.
int page_box_rows(const graph::AttentionProblem& problem, const attention::ForwardConfig& config);

/// Its twin with two consumers for three, which serves where tiles are few or part empty.
std::optional<attention::ForwardConfig> with_small_tiles(const graph::AttentionProblem& problem,
                                                         attention::ForwardConfig config);

runtime::KernelRequest forward_kernel(const attention::ForwardConfig& config,
                                      const ScoreFunction& function = {});
runtime::KernelRequest forward_table_kernel();
runtime::KernelRequest forward_merge_kernel();

}  // namespace treadle::engines::sm90
