#include "lowering.h"

namespace treadle::cudnn {
namespace {

void lower_matmul(Lowering& lowering) {
  // It fills what overrides of M, N and K leave out, and those are declined.
  lowering.number("padding");
  const Index result = lowering.output("C");
  const MatmulOptions options = {.type = lowering.declared_type(result)};
  Result product = lowering.apply({lowering.input("0"), lowering.input("1")},
                                  [&](Graph& graph, const std::vector<Tensor>& inputs) {
                                    return graph.matmul(inputs[0], inputs[1], options);
                                  });
  product.strides = row_major(product.dims);
  lowering.define(result, std::move(product));
}

}  // namespace

Rule matmul_rule(std::string_view operation) {
  return operation == "matmul" ? lower_matmul : nullptr;
}

}  // namespace treadle::cudnn
