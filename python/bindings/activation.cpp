#include "activation.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "arguments.h"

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
        return builtin(kSwish, kSwishBackward, x);
      case Kind::kSquaredRelu: {
        // Where ReLU has no slope the root is 0, so its derivative can be left out.
        const Factor root = soft_clamp(call(kRelu, {x}), constants[0]);
        return product(root, root);
      }
      case Kind::kClampedSwiGlu: {
        const Tensor limit = constant(constants[1]);
        const Factor swish =
            builtin(kSwish, kSwishBackward, call(kMin, {x, limit}), {.beta = constants[0]});
        return {swish.value, [=, this](Tensor gradient) {
                  return unless_above(x, limit, swish.backward(gradient));
                }};
      }
      default:
        return product(soft_clamp(x, constants[0]), builtin(kSigmoid, kSigmoidBackward, x));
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

  [[nodiscard]] Factor builtin(Pointwise forward, Pointwise backward, Tensor x,
                               const PointwiseOptions& options = {}) const {
    return {[=, this] { return graph_.pointwise(forward, {x}, options); },
            [=, this](Tensor gradient) {
              return graph_.pointwise(backward, {gradient, x}, options);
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

std::vector<Tensor> Activation::differentiate(Graph& graph, DataType type,
                                              const std::vector<Tensor>& x, Tensor gradient) const {
  const Factors factors(*this, graph, type);
  const Factor gate = factors.first(x[0]);
  if (arguments() == 1) return {gate.backward(gradient)};
  const Factor up = factors.second(x[1]);
  return {gate.backward(factors.times(gradient, up.value())),
          up.backward(factors.times(gradient, gate.value()))};
}

}  // namespace treadle::python
