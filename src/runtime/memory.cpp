#include "runtime/memory.h"

#include "runtime/context.h"
#include "runtime/driver.h"

namespace treadle::runtime {
namespace {

/// `release` takes the address. Its failures are dropped: they mean that the context is lost, and
/// the memory with it.
template <class Release>
std::shared_ptr<void> own(cu::Address address, cu::Context context, Release release) {
  return {reinterpret_cast<void*>(address), [address, context, release](void* /*data*/) {
            const Driver& api = driver();
            if (api.push_context(context) != cu::kSuccess) return;
            release(address);
            cu::Context popped = nullptr;
            api.pop_context(&popped);
          }};
}

}  // namespace

std::shared_ptr<void> allocate(int device, std::size_t bytes) {
  cu::Context context = primary_context(device);
  const ContextScope scope(context);
  cu::Address address = 0;
  check(driver().allocate(&address, bytes), "allocating GPU memory");
  return own(address, context, driver().release);
}

std::shared_ptr<void> allocate_on_stream(int device, std::size_t bytes, void* stream) {
  const ContextScope scope(primary_context(device), device, stream);
  cu::Address address = 0;
  check(driver().allocate_on_stream(&address, bytes, stream), "allocating GPU memory");
  return own(address, context_of(nullptr),
             [stream](cu::Address held) { driver().release_on_stream(held, stream); });
}

void wait_for_stream(int device, void* stream) {
  const ContextScope scope(primary_context(device), device, stream);
  check(driver().synchronize_stream(stream), "waiting for the stream");
}

}  // namespace treadle::runtime
