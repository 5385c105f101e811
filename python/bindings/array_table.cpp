#include "array_table.h"

#include <algorithm>
#include <utility>

#include "treadle/error.h"

namespace treadle::python {

Slot ArrayTable::add(const Array* array) {
  pointers_.at(count_) = array;
  return {count_++, array};
}

Slot ArrayTable::read(nb::handle object, const char* name) {
  if (object.is_none()) return add(nullptr);
  Array array = object.is(call_.first().object) ? call_.first() : call_.read(object, name);
  array.name = name;
  return add(&held_.at(count_).emplace(matmul_readable(call_, std::move(array))));
}

Slot ArrayTable::add(const MatrixArgument& matrix) {
  const Slot values = {count_, &matrix.matrix()};
  for (const Array* array : matrix.arrays()) add(array);
  return values;
}

Slot ArrayTable::allocate(const char* name, DataType type, const Shape& dims, bool is_wanted) {
  return is_wanted ? result(nb::none(), name, type, dims) : add(nullptr);
}

Slot ArrayTable::result(nb::handle given, const char* name, DataType type, const Shape& dims) {
  const ResultSpec spec = {name, type, dims, row_major_strides(dims), Access::kElements};
  given_.at(count_) = nb::borrow(given);
  return add(&held_[count_].emplace(call_.result(given, spec)));
}

Slot ArrayTable::hold(Array result) {
  given_.at(count_) = nb::none();
  return add(&held_[count_].emplace(std::move(result)));
}

nb::list ArrayTable::results() const {
  nb::list results;
  for (std::size_t i = 0; i < count_; ++i) {
    if (given_[i].is_valid()) results.append(call_.finish(*pointers_[i], given_[i]));
  }
  return results;
}

Tensor SlotTensors::input(Slot slot) {
  Tensor& tensor = tensors_[slot.place];
  if (tensor.id < 0) tensor = graph_.input(slot->spec());
  return tensor;
}

std::optional<Tensor> SlotTensors::optional_input(Slot slot) {
  return slot ? std::optional(input(slot)) : std::nullopt;
}

Tensor SlotTensors::rows(Slot slot) {
  if (slot->rank() == 2) return input(slot);
  return graph_.reshape(input(slot), matrix_dims(slot->dims).vector());
}

Tensor SlotTensors::matrix(Slot slot, const MatrixArgument& argument, DataType type) {
  return argument.add_to(graph_, std::span(tensors_).subspan(slot.place), type);
}

void SlotTensors::output(Slot slot, Tensor tensor) {
  graph_.validate();
  const std::vector<std::int64_t>& dims = graph_.spec(tensor).dims;
  std::vector<std::int64_t> strides(dims.size());
  std::int64_t stride = 1;
  std::int64_t elements = 1;
  for (std::size_t axis = dims.size(); axis-- > 0;) {
    strides[axis] = std::exchange(stride, stride * std::max<std::int64_t>(dims[axis], 1));
    elements *= dims[axis];
  }
  if (elements != slot->dims.product() || graph_.spec(tensor).type != slot->type) {
    throw InvalidArgument(std::string(slot->name) + " does not fit the other arrays");
  }
  if (dims == slot->dims.vector()) strides = slot->strides.vector();
  graph_.output(tensor, {std::move(strides), {}, slot->name});
  tensors_[slot.place] = tensor;
}

std::vector<Tensor> SlotTensors::finish() && {
  for (std::size_t place = 0; place < arrays_.size(); ++place) {
    optional_input({place, arrays_[place]});
  }
  return std::move(tensors_);
}

Shape matrix_dims(const Shape& dims) {
  return {Shape(dims.begin(), dims.rank() - 1).product(), dims.back()};
}

void refuse_shape(const Array& array, const std::string& expected) {
  throw InvalidArgument(std::string(array.name) + " has shape " + array.dims.text() +
                        ", but must be " + expected);
}

}  // namespace treadle::python
