// GPU memory for adapters whose callers bring no allocator. Plans never use it.
#pragma once

#include <cstddef>
#include <memory>

namespace treadle::runtime {

/// Releasing it waits for the device, so any stream may use it. `bytes` is positive.
std::shared_ptr<void> allocate(int device, std::size_t bytes);

/// Allocated and released in the order of `stream`, which must outlive it. Never waits, and can be
/// captured in a CUDA graph. `bytes` is positive.
std::shared_ptr<void> allocate_on_stream(int device, std::size_t bytes, void* stream);

void wait_for_stream(int device, void* stream);

}  // namespace treadle::runtime
