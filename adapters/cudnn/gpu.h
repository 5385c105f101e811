// What cuDNN's interface needs of the driver, beyond what a Plan does.
#pragma once

#include <functional>

#include "cudnn_frontend/generic_graph.h"

namespace treadle::cudnn {

/// The CPU if it is chosen or there is no GPU, and otherwise this thread's current GPU.
Device resolve_device(DeviceChoice choice);

/// For a `runtime::SmLimit`: the fewer of the SMs asked for and those of the current context.
int resolve_sms(Device device, int wanted);

/// Captures what `launch` puts on the stream that it is given, as the one node of `cuda_graph`.
void capture_into(void* cuda_graph, bool replace, int device,
                  const std::function<void(void* stream)>& launch);

}  // namespace treadle::cudnn
