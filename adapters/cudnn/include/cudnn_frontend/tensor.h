#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#if __has_include(<cuda_bf16.h>)
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "cudnn_frontend/generic_graph.h"

namespace cudnn_frontend::graph {

/// Both kinds are carried by the graph, and give the same results.
enum class ScalarType { RUNTIME_PARAM, COMPILE_TIME_CONST };

class Tensor_attributes : public treadle::cudnn::SharedTensor {
 public:
  using uid_t = std::int64_t;

  Tensor_attributes() = default;
  Tensor_attributes(float scalar, ScalarType kind = {}) {
    hold(static_cast<double>(scalar), DataType_t::FLOAT, kind);
  }
  Tensor_attributes(double scalar, ScalarType kind = {}) { hold(scalar, DataType_t::DOUBLE, kind); }
  Tensor_attributes(std::int32_t scalar, ScalarType kind = {}) {
    hold(std::int64_t{scalar}, DataType_t::INT32, kind);
  }
  Tensor_attributes(std::int64_t scalar, ScalarType kind = {}) {
    hold(scalar, DataType_t::INT64, kind);
  }
#if __has_include(<cuda_bf16.h>)
  Tensor_attributes(const __half& scalar, ScalarType kind = {}) {
    hold(static_cast<double>(__half2float(scalar)), DataType_t::HALF, kind);
  }
  Tensor_attributes(const __nv_bfloat16& scalar, ScalarType kind = {}) {
    hold(static_cast<double>(__bfloat162float(scalar)), DataType_t::BFLOAT16, kind);
  }
#endif

  Tensor_attributes& set_name(const std::string& text) { return set(name, text); }
  Tensor_attributes& set_uid(uid_t number) { return set(uid, number); }
  Tensor_attributes& clear_uid() { return set(uid, std::nullopt); }
  Tensor_attributes& set_data_type(DataType_t given) { return set(type, given); }
  Tensor_attributes& set_dim(const std::vector<std::int64_t>& list) { return set(dims, list); }
  Tensor_attributes& set_stride(const std::vector<std::int64_t>& list) {
    return set(strides, list);
  }
  Tensor_attributes& set_is_virtual(bool on) { return set(is_virtual, on); }
  Tensor_attributes& set_output(bool on) { return set(is_virtual, !on); }
  Tensor_attributes& set_is_pass_by_value(bool on) { return set(is_pass_by_value, on); }
  /// Drops a compile-time constant, so that the value comes from the variant pack, in host memory.
  Tensor_attributes& set_as_runtime_parameter() {
    if (kind_ == ScalarType::COMPILE_TIME_CONST) value.reset();
    return set_is_pass_by_value(true);
  }
  template <class Number>
  Tensor_attributes& set_compile_time_constant(const Number& scalar) {
    kind_ = ScalarType::COMPILE_TIME_CONST;
    return set(value, Tensor_attributes(scalar).value).set_is_pass_by_value(true);
  }
  Tensor_attributes& set_reordering_type(TensorReordering_t kind) { return set(reordering, kind); }
  Tensor_attributes& set_alignment(std::int64_t bytes) { return set(alignment, bytes); }
  Tensor_attributes& set_ragged_offset(const std::shared_ptr<Tensor_attributes>& offset) {
    return set(ragged_offset, offset);
  }
  Tensor_attributes& set_ragged_offset_multiplier(std::int64_t multiplier) {
    return set(ragged_multiplier, multiplier);
  }
  Tensor_attributes& set_vector_count_and_dimension(std::int64_t count, std::int64_t dimension) {
    return set(vector_count, count).set(vector_dimension, dimension);
  }

  [[nodiscard]] std::string get_name() const { return name; }
  [[nodiscard]] bool has_uid() const { return uid.has_value(); }
  [[nodiscard]] uid_t get_uid() const { return uid.value_or(0); }
  [[nodiscard]] DataType_t get_data_type() const { return type; }
  [[nodiscard]] std::vector<std::int64_t> get_dim() const { return dims; }
  [[nodiscard]] std::vector<std::int64_t> get_stride() const { return strides; }
  [[nodiscard]] bool get_is_virtual() const { return is_virtual; }
  [[nodiscard]] bool get_is_pass_by_value() const { return is_pass_by_value; }
  [[nodiscard]] bool get_has_compile_time_constant() const { return value.has_value(); }
  [[nodiscard]] TensorReordering_t get_reordering_type() const { return reordering; }
  [[nodiscard]] std::int64_t get_alignment() const { return alignment; }
  [[nodiscard]] std::int64_t get_vector_count() const { return vector_count; }
  [[nodiscard]] std::int64_t get_vector_dimension() const { return vector_dimension; }
  [[nodiscard]] bool has_ragged_offset_multiplier() const { return ragged_multiplier != 1; }
  [[nodiscard]] std::int64_t get_ragged_offset_multiplier() const { return ragged_multiplier; }
  [[nodiscard]] std::shared_ptr<Tensor_attributes> get_ragged_offset() const {
    return std::static_pointer_cast<Tensor_attributes>(ragged_offset);
  }
  [[nodiscard]] std::int64_t get_volume() const {
    std::int64_t volume = 1;
    for (const std::int64_t dim : dims) volume *= dim;
    return volume;
  }

 private:
  template <class Field, class Value>
  Tensor_attributes& set(Field& field, const Value& given) {
    field = given;
    return *this;
  }

  void hold(treadle::cudnn::Scalar scalar, DataType_t scalar_type, ScalarType kind) {
    kind_ = kind;
    value = scalar;
    type = scalar_type;
    dims = strides = {1};
    is_pass_by_value = true;
  }

  ScalarType kind_ = ScalarType::RUNTIME_PARAM;
};

}  // namespace cudnn_frontend::graph

namespace cudnn_frontend::detail {

using Tensor = std::shared_ptr<graph::Tensor_attributes>;

}  // namespace cudnn_frontend::detail
