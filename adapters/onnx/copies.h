// The runtime's copies to and from a GPU. One of each object serves all sessions for good.
#pragma once

#include "ort.h"

namespace treadle::onnx {

/// For a run's inputs and outputs, constants, and tensors outside any session.
ort::Transfer* gpu_transfer();

/// For the nodes that the runtime puts between Treadle's and the CPU provider's. Its own stand-ins
/// for these would leave the result of a copy to the GPU in host memory.
const ort::Registry* copy_kernels();

}  // namespace treadle::onnx
