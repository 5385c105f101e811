// Reads the buffers of a cuDNN variant pack, of which only the addresses count.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <vector>

#include "cudnn_frontend/generic_graph.h"

namespace treadle::python {

namespace nb = nanobind;

struct Extent {
  void* data = nullptr;
  std::size_t bytes = cudnn::kUnknownBytes;
  cudnn::Memory memory = cudnn::Memory::kAny;
};

/// Of None, an address, a PyTorch tensor or a DLPack array.
Extent extent_of(nb::handle buffer);

/// The keys are uids or graph tensors. Entries with None on either side are left out.
std::vector<cudnn::Buffer> buffers_of(const nb::dict& pack);

/// (dims, strides or None, DLPack's type code, bits, whether it is in host memory).
nb::tuple describe_array(nb::handle array);

}  // namespace treadle::python
