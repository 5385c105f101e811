// The chunked kernels that a delta rule compiles.
#pragma once

#include "delta_rule/config.h"
#include "graph/delta_rule_node.h"
#include "runtime/kernel.h"

namespace treadle::engines::chunked {

/// Everything that is compiled in, but for the scan's purpose.
struct Variant {
  DataType element;
  delta_rule::Config config;
  /// What portable kernels are compiled for.
  int capability = 0;
};

delta_rule::Type type_of(const graph::Operand& tensor);
/// For Hopper's kernels.
Variant variant_of(const graph::DeltaRule& problem);
/// For those of any GPU whose blocks may have `shared_bytes`. Every size fits in 99 KB.
Variant portable(Variant variant, int capability, int shared_bytes);

runtime::KernelRequest prepare_kernel(const Variant& variant);
runtime::KernelRequest scan_kernel(const Variant& variant, delta_rule::Scan scan);
runtime::KernelRequest compose_kernel(const Variant& variant);
/// `group` is the value heads for each head of Q and K.
runtime::KernelRequest gradient_kernel(const Variant& variant, int group);
runtime::KernelRequest gate_sum_kernel(const Variant& variant);

}  // namespace treadle::engines::chunked
