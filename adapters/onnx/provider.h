// The execution provider of one session.
#pragma once

#include "ort.h"
#include "treadle/plan.h"

namespace treadle::onnx {

inline constexpr const char* kProviderName = "TreadleExecutionProvider";

/// `logger` must outlive it.
ort::Provider* new_provider(Device device, const ort::SessionOptions* options,
                            const ort::Logger* logger);
void delete_provider(ort::Provider* provider);

}  // namespace treadle::onnx
