// A problem of quantisation in the terms of kernels/quantization/parameters.h, for both engines.
#pragma once

#include <array>

#include "engines/quantization/engines.h"
#include "quantization/parameters.h"

namespace treadle::engines {

quantization::ScaleType scale_type_of(DataType type);
quantization::Recipe recipe_of(DataType values, DataType scales, ScaleRule rule);

/// Why the tiles of a tensor cannot be counted in 31 bits, if they cannot.
std::optional<std::string> decline_size(const graph::Quantized& tensor);

template <class Config, class Parameters>
struct QuantizationCall {
  Config config = {};
  /// Without addresses.
  Parameters parameters = {};
  DataType wide_type = {}, values_type = {}, scales_type = {};
  /// Of the wide tensor, the values, the scales and the global scale, or -1.
  std::array<int, 4> ids = {};

  [[nodiscard]] Parameters bound(const Execution& execution) const {
    Parameters p = parameters;
    auto id = ids.begin();
    for (quantization::Matrices* one : {&p.wide, &p.values, &p.scales, &p.global_scale}) {
      one->data = *id < 0 ? nullptr : execution.addresses[*id];
      ++id;
    }
    return p;
  }
};

using DequantizeCall =
    QuantizationCall<quantization::DequantizeConfig, quantization::DequantizeParameters>;
using QuantizeCall =
    QuantizationCall<quantization::QuantizeConfig, quantization::QuantizeParameters>;

DequantizeCall call_of(const graph::DequantizeProblem& problem);
QuantizeCall call_of(const graph::QuantizeProblem& problem);

}  // namespace treadle::engines
