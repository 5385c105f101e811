// Batch norm whose batch is spread evenly over GPUs. Each reduces its own part to two numbers for
// each channel, and `peer_stats` carries those to the others. A graph may hold no unused operation,
// so each result is built only if it is wanted.
#include <functional>
#include <utility>

#include "lowering.h"

namespace treadle::cudnn {
namespace {

class SpreadBatch {
 public:
  explicit SpreadBatch(Lowering& lowering) : lowering_(lowering), x_(lowering.input("input")) {
    if (lowering.held_type(x_) == DataType::kFloat64) {
      decline("peer_stats carries FLOAT, which would round the statistics of a DOUBLE input");
    }
    const Dims& dims = lowering.entry(x_).dims;
    if (dims.size() < 2) support::refuse("the input has dims ", dims, "; it needs (N, C, ...)");
    channel_dims_.assign(dims.size(), 1);
    channel_dims_[1] = dims[1];
    for (int axis = 0; axis < std::ssize(dims); ++axis) {
      if (axis == 1) continue;
      axes_.push_back(axis);
      own_count_ *= static_cast<double>(dims[axis]);
    }
    while (const auto peer =
               lowering.optional_input("peer_stats." + std::to_string(mailboxes_.size()))) {
      mailboxes_.push_back(lowering.read(*peer));
    }
  }

  [[nodiscard]] const TensorEntry& x() const { return lowering_.entry(x_); }
  [[nodiscard]] const Dims& channel_dims() const { return channel_dims_; }
  [[nodiscard]] const std::vector<int>& axes() const { return axes_; }
  /// The elements of one channel, on all GPUs together.
  [[nodiscard]] double count() const { return own_count_ * ranks(); }
  [[nodiscard]] double own_count() const { return own_count_; }

  Tensor of(Pointwise operation, const std::vector<Tensor>& arguments) {
    return graph().pointwise(operation, arguments, {.type = DataType::kFloat32});
  }
  Tensor over(Tensor values, double divisor) {
    return of(Pointwise::kDiv, {values, graph().constant(divisor)});
  }
  Tensor squared(Tensor values) { return of(Pointwise::kMul, {values, values}); }

  Tensor per_channel(const char* role) {
    const Index index = lowering_.input(role);
    const Tensor tensor = lowering_.read(index);
    const TensorEntry& entry = lowering_.entry(index);
    if (entry.dims != channel_dims_) {
      support::refuse(label_of(entry), " has dims ", entry.dims, "; it needs ", channel_dims_);
    }
    return tensor;
  }

  Tensor own_sum(Tensor values) {
    return graph().reduce(Reduction::kSum, values, axes_, DataType::kFloat32);
  }

  /// Sends two numbers for each channel, and receives those of every GPU.
  Tensor exchange(Tensor first, Tensor second) {
    const Tensor both = graph().concatenate({first, second}, 1);
    return graph().all_gather(graph().reshape(both, {2 * channel_dims_[1]}), mailboxes_);
  }

  /// Every GPU's first (0) or second (1) number, as (P, C, 1, ...).
  Tensor part(Tensor exchanged, int which) {
    const std::int64_t channels = channel_dims_[1];
    Dims dims = channel_dims_;
    dims[0] = std::ssize(mailboxes_);
    return graph().reshape(
        graph().slice(exchanged, {{0, dims[0]}, {which * channels, (which + 1) * channels}}), dims);
  }

  Tensor mean_over_ranks(Tensor values) {
    return over(graph().reduce(Reduction::kSum, values, {0}, DataType::kFloat32), ranks());
  }

  void define_per_channel(const char* role, const std::function<Tensor()>& formula) {
    if (const auto index = lowering_.optional_output(role)) {
      lowering_.define(*index, {formula(), DataType::kFloat32, channel_dims_,
                                strides_like(channel_dims_, x().strides)});
    }
  }

 private:
  Graph& graph() { return lowering_.graph(); }
  [[nodiscard]] double ranks() const { return static_cast<double>(mailboxes_.size()); }

  Lowering& lowering_;
  Index x_;
  Dims channel_dims_;
  std::vector<int> axes_;
  double own_count_ = 1;
  std::vector<Tensor> mailboxes_;
};

/// Builds its formula at the first call, if there is one.
std::function<Tensor()> on_demand(std::function<Tensor()> formula) {
  return [formula = std::move(formula), tensor = std::optional<Tensor>()]() mutable {
    if (!tensor) tensor = formula();
    return *tensor;
  };
}

}  // namespace

void lower_peer_norm(Lowering& lowering) {
  using enum Pointwise;
  SpreadBatch batch(lowering);
  for (const char* role :
       {"scale", "bias", "epsilon", "in_running_mean", "in_running_var", "momentum"}) {
    lowering.optional_input(role);
  }
  const auto scalar = [&](const char* role) {
    const Index index = lowering.input(role);
    const Tensor tensor = lowering.read_for_broadcast(index);
    const TensorEntry& entry = lowering.entry(index);
    if (element_count(entry.dims) != 1) {
      support::refuse(label_of(entry), " has dims ", entry.dims, "; it must have one element");
    }
    return tensor;
  };

  const Tensor x = lowering.read(lowering.input("input"));
  const Tensor own_mean = batch.over(batch.own_sum(x), batch.own_count());
  const Tensor own_squares = batch.own_sum(batch.squared(batch.of(kSub, {x, own_mean})));
  const Tensor exchanged = batch.exchange(own_mean, batch.over(own_squares, batch.own_count()));
  const Tensor means = batch.part(exchanged, 0);
  const Tensor mean = batch.mean_over_ranks(means);
  // The variance within the parts plus that between them: nothing cancels.
  const auto variance = on_demand([&] {
    const Tensor between = batch.squared(batch.of(kSub, {means, mean}));
    return batch.mean_over_ranks(batch.of(kAdd, {batch.part(exchanged, 1), between}));
  });
  const auto inv_std = on_demand([&] {
    return batch.of(kRsqrt, {batch.of(kAdd, {variance(), scalar("epsilon")})});
  });

  if (const auto y = lowering.optional_output("Y")) {
    NormOptions options = {.axes = batch.axes(),
                           .scale = batch.per_channel("scale"),
                           .type = lowering.declared_type(*y),
                           .statistics = NormStatistics{mean, inv_std()}};
    if (lowering.optional_input("bias")) options.bias = batch.per_channel("bias");
    lowering.define(*y, {lowering.graph().norm(x, options).output, lowering.declared_type(*y),
                         batch.x().dims, batch.x().strides});
  }
  const auto moved = [&](const char* role, Tensor to) {
    const Tensor old = batch.per_channel(role);
    return batch.of(kAdd, {old, batch.of(kMul, {scalar("momentum"), batch.of(kSub, {to, old})})});
  };
  batch.define_per_channel("MEAN", [&] { return mean; });
  batch.define_per_channel("INV_VARIANCE", inv_std);
  batch.define_per_channel("NEXT_RUNNING_MEAN", [&] { return moved("in_running_mean", mean); });
  batch.define_per_channel("NEXT_RUNNING_VAR", [&] {
    return moved("in_running_var", batch.over(variance(), (batch.count() - 1) / batch.count()));
  });
}

void lower_peer_norm_backward(Lowering& lowering) {
  using enum Pointwise;
  SpreadBatch batch(lowering);
  lowering.optional_input("scale");
  const Index grad_index = lowering.input("grad");
  const Tensor grad = lowering.read(grad_index);
  const Dims& dims = batch.x().dims;
  if (const TensorEntry& entry = lowering.entry(grad_index); entry.dims != dims) {
    support::refuse(label_of(entry), " has dims ", entry.dims, "; it needs the input's, ", dims);
  }
  const Tensor x = lowering.read(lowering.input("input"));
  const Tensor inv_std = batch.per_channel("inv_variance");
  const Tensor normal = batch.of(kMul, {batch.of(kSub, {x, batch.per_channel("mean")}), inv_std});
  const Tensor exchanged =
      batch.exchange(batch.own_sum(batch.of(kMul, {grad, normal})), batch.own_sum(grad));
  // cuDNN gives every GPU the whole batch's gradients divided by the number of GPUs.
  const auto grad_scale =
      on_demand([&] { return batch.mean_over_ranks(batch.part(exchanged, 0)); });
  const auto grad_bias = on_demand([&] { return batch.mean_over_ranks(batch.part(exchanged, 1)); });

  if (const auto dx = lowering.optional_output("DX")) {
    const Tensor slope = batch.over(grad_scale(), batch.own_count());
    const Tensor shift = batch.over(grad_bias(), batch.own_count());
    const Tensor fit = batch.of(kAdd, {batch.of(kMul, {normal, slope}), shift});
    const Tensor factor = batch.of(kMul, {batch.per_channel("scale"), inv_std});
    lowering.define(*dx, {batch.of(kMul, {batch.of(kSub, {grad, fit}), factor}), DataType::kFloat32,
                          dims, channels_last(dims)});
  }
  batch.define_per_channel("DSCALE", grad_scale);
  batch.define_per_channel("DBIAS", grad_bias);
}

}  // namespace treadle::cudnn
