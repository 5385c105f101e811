#include "engines/conv/staging.h"

#include <algorithm>
#include <utility>

#include "engines/pointwise/engines.h"
#include "runtime/device.h"

namespace treadle::engines::convolution {

using codegen::Fold;
using std::int64_t;

Region copy_of(const Access& from, const Access& to) {
  Region region = {from.dims, {}, {from}, {to}, {}};
  region.expression.add_result(convert(region.expression.input(0, from.type), to.type));
  return region;
}

std::optional<int64_t> pixel_stride(const graph::Operand& image) {
  int64_t stride = 0;
  int64_t pixels = 1;
  for (const int axis : {kWide, kHigh, kDeep, kImage}) {
    if (image.dims[axis] == 1) continue;
    if (pixels == 1) stride = image.strides[axis];
    if (image.strides[axis] != pixels * stride) return std::nullopt;
    pixels *= image.dims[axis];
  }
  return stride;
}

int64_t count_pixels(const Dims& image) {
  return image[kImage] * image[kDeep] * image[kHigh] * image[kWide];
}

void to_matrices(graph::Operand& image) {
  image.strides = {image.strides[kGroup], pixel_stride(image).value_or(0), image.strides[kChannel]};
  image.dims = {image.dims[kGroup], count_pixels(image.dims), image.dims[kChannel]};
}

graph::Operand to_transposed_matrices(graph::Operand image) {
  to_matrices(image);
  image.dims = {image.dims[0], image.dims[2], image.dims[1]};
  image.strides = {image.strides[0], 1, image.strides[1]};
  return image;
}

void add_batch_dim(graph::Operand& operand, int64_t size) {
  operand.dims.insert(operand.dims.begin(), size);
  operand.strides.insert(operand.strides.begin(), 0);
}

Access as_filters(Access sums, const Dims& dims, int64_t row_pitch, int64_t tap_pitch) {
  sums.dims.resize(1);
  sums.dims.insert(sums.dims.end(), dims.begin(), dims.end());
  sums.strides.insert(sums.strides.end(), {row_pitch * dims[kHigh], row_pitch, tap_pitch});
  return sums;
}

std::vector<int> parts_that_fill(int64_t blocks, int64_t steps, int sm_count, int waves) {
  std::vector<int> parts = {1};
  for (int64_t wave = 1; wave <= waves; ++wave) {
    const int64_t wanted = std::max<int64_t>(wave * sm_count / blocks, 1);
    const auto count = static_cast<int>(tile::ceil_div(steps, tile::ceil_div(steps, wanted)));
    if (count != parts.back()) parts.push_back(count);
  }
  return parts;
}

conv::Taps taps_of(const graph::WindowAxes& axes, bool is_transposed) {
  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  const auto divisor = [&](int64_t value) { return tile::Divisor::of(narrow(value)); };
  conv::Taps taps = {.axes = {}, .count = narrow(product_of(axes, &graph::WindowAxis::taps))};
  for (int i = 0; i < graph::kSpatialAxes; ++i) {
    const auto& [size, positions, count, stride, dilation, before] = axes[i];
    taps.axes[i] = {divisor(is_transposed ? size : positions),
                    divisor(count),
                    {narrow(stride), narrow(dilation), narrow(-before), 1},
                    divisor(is_transposed ? stride : 1),
                    narrow(is_transposed ? positions : size)};
    if (is_transposed) taps.axes[i].steps = {1, narrow(-dilation), narrow(before), narrow(stride)};
  }
  return taps;
}

Region store_of_sums(const Access& to) {
  return copy_of({{graph::kSums, to.type, to.dims, Dims(to.dims.size())}}, to);
}

std::optional<std::string> decline_gpu(Device device) {
  if (device.kind != Device::Kind::kCuda) return "it needs tensors on a CUDA device";
  return std::nullopt;
}

Access Staging::allocate(DataType type, const Dims& dims, const Order& order, int64_t least) {
  Dims strides(dims.size());
  int64_t elements = 1;
  for (const int axis : order) {
    strides[axis] = dims[axis] == 1 ? 0 : elements;
    elements *= dims[axis];
  }
  return {{stages_->temporary(type, {std::max(elements, least)}, {1}).id, type, dims, strides}};
}

void Staging::fill_with_zeros(const Access& to) {
  Region& region = before_.emplace_back(Region{to.dims, {}, {}, {to}, {}});
  region.expression.add_result(region.expression.constant(0, to.type));
}

void Staging::copy(const Access& from, Access to) {
  to.dims = from.dims;
  before_.push_back(copy_of(from, to));
}

Access Staging::copied(const Access& from, DataType type, const Order& order, int64_t multiple,
                       bool clears) {
  Dims padded = from.dims;
  padded[order[0]] = tile::round_up(padded[order[0]], multiple);
  Access to = allocate(type, padded, order);
  if (clears) fill_with_zeros(to);
  copy(from, to);
  if (!clears) to.dims = from.dims;
  return to;
}

void Staging::finish_from(const Access& sums, Region epilogue) {
  epilogue.inputs[0] = sums;
  finish_with(std::move(epilogue));
}

void Staging::finish_from_parts(const Access& parts, const Region& epilogue) {
  Region total = {parts.dims, {}, {parts}, epilogue.outputs, {}};
  total.expression.add_result(total.expression.input(0, parts.type));
  Access& output = total.outputs[0];
  output.dims = parts.dims;
  output.strides.insert(output.strides.begin(), 0);
  if (parts.dims[0] > 1) {
    output.fold = Fold::kSum;
    total.reduced.resize(parts.dims.size());
    total.reduced[0] = true;
  }
  finish_with(std::move(total));
}

void Staging::trim(Region& epilogue, bool folds, const std::function<bool(const Access&)>& fits) {
  const auto can_stay = [&](const Access& output) {
    return output.fold == Fold::kNone || (folds && fits(output));
  };
  if (!std::ranges::all_of(epilogue.inputs, fits) ||
      !std::ranges::all_of(epilogue.outputs, can_stay)) {
    const Access sums = allocate(epilogue.inputs[0].type, epilogue.dims, kChannelsLast);
    finish_from(sums, std::exchange(epilogue, store_of_sums(sums)));
  }
  for (Access& output : epilogue.outputs) {
    if (fits(output)) continue;
    const Access own = allocate(output.type, epilogue.dims, kChannelsLast);
    finish_with(copy_of(own, std::exchange(output, own)));
  }
}

std::unique_ptr<Executable> Staging::around(std::unique_ptr<Executable> kernel, Device device,
                                            const Knobs& knobs) && {
  const RegionEngine& engine = device.kind == Device::Kind::kCpu ? kCpuRegion : kCudaRegion;
  const auto add = [&](const Region& region) { stages_->add(engine.build(region, device, knobs)); };
  std::ranges::for_each(before_, add);
  if (kernel) stages_->add(std::move(kernel));
  std::for_each(after_.rbegin(), after_.rend(), add);
  return std::move(stages_);
}

}  // namespace treadle::engines::convolution
