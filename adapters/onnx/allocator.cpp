#include "allocator.h"

#include <map>
#include <mutex>
#include <utility>

#include "support/text.h"

namespace treadle::onnx {
namespace {

struct PoolAllocator : ort::Allocator {
  const ort::MemoryInfo* memory = nullptr;
  std::shared_ptr<Pool> pool;
};

/// Null is the only way to tell the runtime of a failure.
void* allocate_or_null(ort::Allocator* self, std::size_t bytes) {
  try {
    return static_cast<PoolAllocator*>(self)->pool->allocate(bytes);
  } catch (const std::exception&) {
    return nullptr;
  }
}

}  // namespace

const ort::MemoryInfo* memory_of(int gpu) {
  static std::mutex mutex;
  static auto* const known = new std::map<int, ort::MemoryInfo*>;
  const std::lock_guard lock(mutex);
  ort::MemoryInfo*& memory = (*known)[gpu];
  if (memory == nullptr) {
    // With any other alignment the runtime would take it for another device than "cuda".
    ort::check(ort::api().create_memory_info("Cuda", ort::Kind::kGpu, kNvidia, gpu,
                                             ort::MemoryType::kDefault, 0,
                                             ort::AllocatorType::kDevice, &memory));
  }
  return memory;
}

ort::Allocator* new_allocator(int gpu, std::shared_ptr<Pool> pool) {
  auto allocator = std::make_unique<PoolAllocator>();
  allocator->memory = memory_of(gpu);
  allocator->pool = std::move(pool);
  allocator->allocate = allocator->reserve = allocate_or_null;
  allocator->release = [](ort::Allocator* self, void* data) {
    static_cast<PoolAllocator*>(self)->pool->release(data);
  };
  allocator->info = [](const ort::Allocator* self) {
    return static_cast<const PoolAllocator*>(self)->memory;
  };
  return allocator.release();
}

void delete_allocator(ort::Allocator* allocator) { delete static_cast<PoolAllocator*>(allocator); }

void* address_of(const ort::Value* value) {
  const std::size_t bytes = ort::get(ort::api().bytes_of, value);
  if (bytes == 0) return nullptr;
  void* data = ort::get(ort::api().data_of, value);
  if (data == nullptr)
    throw Error(support::concat("out of memory for a tensor of ", bytes, " bytes"));
  return data;
}

std::optional<int> gpu_of(const ort::Place* place) {
  const ort::Api& api = ort::api();
  if (api.place_kind(place) != ort::Kind::kGpu || api.place_vendor(place) != kNvidia) {
    return std::nullopt;
  }
  return static_cast<int>(api.place_id(place));
}

}  // namespace treadle::onnx
