#include "activation.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "arguments.h"
#include "graph/arithmetic_types.h"

namespace treadle::python {
namespace {

using enum Pointwise;

/// A function of one argument, at one point. A gated activation is the product of two.
struct Factor {
  std::function<Tensor()> value;
  /// From the gradient of the value to that of the argument.
  std::function<Tensor(Tensor)> backward;
};

/// A factor adds its nodes only when called, since a graph refuses nodes that nothing uses.
class Factors {
 public:
  Factors(const Activation& activation, Graph& graph, DataType type)
      : activation_(activation), graph_(graph), type_(type) {}

  [[nodiscard]] Factor first(Tensor x) const {
    using Kind = Activation::Kind;
    const auto& constants = activation_.constants;
    switch (activation_.kind) {
      case Kind::kNone:
        return identity(x);
      case Kind::kRelu:
        return builtin(kRelu, kReluBackward, x);
      case Kind::kGelu:
      case Kind::kGeGlu:
        return builtin(kGelu, kGeluBackward, x);
      case Kind::kGeluTanh:
      case Kind::kGeGluTanh:
        return builtin(kGeluTanh, kGeluTanhBackward, x);
      case Kind::kSilu:
      case Kind::kSwiGlu:
        return swish(x);
      case Kind::kSquaredRelu: {
        // Where ReLU has no slope the root is 0, so its derivative can be left out.
        const Factor root = soft_clamp(call(kRelu, {x}), constants[0]);
        return product(root, root);
      }
      case Kind::kClampedSwiGlu: {
        const Tensor limit = constant(constants[1]);
        const Factor inner = swish(call(kMin, {x, limit}), constants[0]);
        return {inner.value, [=, this](Tensor gradient) {
                  return unless_above(x, limit, inner.backward(gradient));
                }};
      }
      default:
        return product(soft_clamp(x, constants[0]), sigmoid(x));
    }
  }

  [[nodiscard]] Factor second(Tensor x) const {
    const auto& constants = activation_.constants;
    if (activation_.kind == Activation::Kind::kSituGlu) return soft_clamp(x, constants[1]);
    if (activation_.kind != Activation::Kind::kClampedSwiGlu) return identity(x);
    const Tensor limit = constant(constants[1]);
    const Tensor clamped = call(kMax, {call(kMin, {x, limit}), constant(-constants[1])});
    return {identity(call(kAdd, {clamped, constant(constants[2])})).value,
            [=, this](Tensor gradient) { return unless_above(call(kAbs, {x}), limit, gradient); }};
  }

  [[nodiscard]] Tensor times(Tensor a, Tensor b) const { return call(kMul, {a, b}); }

 private:
  [[nodiscard]] Tensor call(Pointwise operation, const std::vector<Tensor>& arguments) const {
    return graph_.pointwise(operation, arguments);
  }
  [[nodiscard]] Tensor constant(double value) const { return graph_.constant(value, type_); }

  [[nodiscard]] Tensor unless_above(Tensor x, Tensor limit, Tensor gradient) const {
    return call(kSelect, {gradient, constant(0), call(kLessEqual, {x, limit})});
  }

  static Factor identity(Tensor x) {
    return {[x] { return x; }, std::identity()};
  }

  [[nodiscard]] Factor builtin(Pointwise forward, Pointwise backward, Tensor x) const {
    return {[=, this] { return call(forward, {x}); },
            [=, this](Tensor gradient) {
              return call(backward, {gradient, x});
            }};
  }

  /// The built-in derivatives take a second sigmoid for 1 - s, which an epilogue has no time for.
  [[nodiscard]] Factor sigmoid(Tensor x) const {
    return {[=, this] { return call(kSigmoid, {x}); },
            [=, this](Tensor gradient) {
              const Tensor s = call(kSigmoid, {x});
              return times(gradient, times(s, call(kSub, {constant(1), s})));
            }};
  }

  [[nodiscard]] Factor swish(Tensor x, double beta = 1) const {
    const Tensor scaled = beta == 1 ? x : times(x, constant(beta));
    return {[=, this] { return times(x, call(kSigmoid, {scaled})); },
            [=, this](Tensor gradient) {
              const Tensor s = call(kSigmoid, {scaled});
              const Tensor rise = times(times(scaled, s), call(kSub, {constant(1), s}));
              return times(gradient, call(kAdd, {s, rise}));
            }};
  }

  /// limit * tanh(x / limit).
  [[nodiscard]] Factor soft_clamp(Tensor x, double limit) const {
    if (std::isinf(limit)) return identity(x);
    const Factor tanh = builtin(kTanh, kTanhBackward, times(x, constant(1 / limit)));
    return {[=, this] { return times(tanh.value(), constant(limit)); }, tanh.backward};
  }

  [[nodiscard]] Factor product(const Factor& a, const Factor& b) const {
    return {[=, this] { return times(a.value(), b.value()); },
            [=, this](Tensor gradient) {
              return call(kAdd, {a.backward(times(gradient, b.value())),
                                 b.backward(times(gradient, a.value()))});
            }};
  }

  const Activation& activation_;
  Graph& graph_;
  DataType type_;
};

std::vector<std::int64_t> dims_of(Graph& graph, Tensor tensor) {
  graph.validate();
  return graph.spec(tensor).dims;
}

}  // namespace

Activation Activation::from(nb::handle name, nb::handle constants) {
  Activation activation;
  if (name.is_none()) return activation;
  activation.kind = static_cast<Kind>(
      1 + to_choice(name, "activation",
                    {"relu", "gelu", "gelu_tanh", "silu", "squared_relu", "swiglu",
                     "clamped_swiglu", "geglu", "geglu_tanh", "situ_glu"}));
  for (std::size_t i = 0; i < std::min(nb::len(constants), activation.constants.size()); ++i) {
    activation.constants[i] = nb::cast<double>(constants[i]);
  }
  return activation;
}

Tensor Activation::apply(Graph& graph, DataType type, const std::vector<Tensor>& x) const {
  const Factors factors(*this, graph, type);
  const Tensor first = factors.first(x[0]).value();
  return arguments() == 1 ? first : factors.times(first, factors.second(x[1]).value());
}

std::vector<Tensor> Activation::arguments_in(Graph& graph, Tensor sums, bool interleaved) const {
  if (arguments() == 1) return {sums};
  const std::vector<std::int64_t> dims = dims_of(graph, sums);
  const std::int64_t half = dims.back() / 2;
  std::vector<Tensor> halves;
  for (const std::int64_t which : {0, 1}) {
    std::vector<Slice> slices(dims.size());
    slices.back() = interleaved ? Slice{which, {}, 2} : Slice{which * half, (which + 1) * half};
    halves.push_back(graph.slice(sums, slices));
  }
  return halves;
}

Tensor Activation::gradient_of_sums(Graph& graph, DataType type, const std::vector<Tensor>& x,
                                    Tensor gradient, bool interleaved) const {
  const Factors factors(*this, graph, graph::held_as(type));
  const auto rounded = [&](Tensor value) { return graph.pointwise(kIdentity, {value}, {type}); };
  const Factor gate = factors.first(x[0]);
  if (arguments() == 1) return rounded(gate.backward(gradient));
  const Factor up = factors.second(x[1]);
  std::vector parts = {rounded(gate.backward(factors.times(gradient, up.value()))),
                       rounded(up.backward(factors.times(gradient, gate.value())))};
  if (interleaved) {
    std::vector<std::int64_t> dims = dims_of(graph, x[0]);
    dims.push_back(1);
    for (Tensor& part : parts) part = graph.reshape(part, dims);
  }
  return graph.concatenate(parts, -1);
}

}  // namespace treadle::python
