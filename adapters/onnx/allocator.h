// GPU memory as the runtime sees it: its description and its allocators.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "gpu.h"
#include "ort.h"

namespace treadle::onnx {

inline constexpr std::uint32_t kNvidia = 0x10de;

/// The memory that the runtime calls "cuda". It is never destroyed, since tensors refer to it.
const ort::MemoryInfo* memory_of(int gpu);

ort::Allocator* new_allocator(int gpu, std::shared_ptr<Pool> pool);
void delete_allocator(ort::Allocator* allocator);

/// Null for an empty tensor. Throws for one that the runtime made although its allocation failed.
void* address_of(const ort::Value* value);

/// Unset unless the place is such memory.
std::optional<int> gpu_of(const ort::Place* place);

}  // namespace treadle::onnx
