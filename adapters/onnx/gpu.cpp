#include "gpu.h"

#include <algorithm>
#include <bit>
#include <set>
#include <utility>

#include "runtime/context.h"
#include "runtime/library.h"
#include "runtime/memory.h"
#include "support/text.h"

namespace treadle::onnx {
namespace {

namespace cu = runtime::cu;
using runtime::check;
using runtime::ContextScope;
using runtime::is_being_captured;
using runtime::primary_context;

/// What a Plan does not need of the driver.
struct StreamFunctions {
  cu::Result (*copy)(void* to, const void* from, std::size_t bytes, cu::Stream stream) = nullptr;
  cu::Result (*instantiate)(void** executable, void* graph, unsigned long long flags) = nullptr;
  cu::Result (*launch)(void* executable, cu::Stream stream) = nullptr;
  cu::Result (*destroy_executable)(void* executable) = nullptr;

  StreamFunctions() {
    const runtime::Library library(runtime::driver().path);
    library.bind(copy, "cuMemcpyAsync");
    library.bind(instantiate, "cuGraphInstantiateWithFlags");
    library.bind(launch, "cuGraphLaunch");
    library.bind(destroy_executable, "cuGraphExecDestroy");
  }
};

const StreamFunctions& stream_functions() {
  static const StreamFunctions kFunctions;
  return kFunctions;
}

/// It takes turns with the default one, and so with `copy_and_wait`.
std::shared_ptr<void> new_blocking_stream() {
  cu::Stream stream = nullptr;
  check(runtime::driver().create_stream(&stream, 0), "creating a stream");
  return {stream, runtime::driver().destroy_stream};
}

/// The streams that callers have given to live sessions, each with its GPU.
struct GivenStreams {
  std::mutex mutex;
  std::multiset<std::pair<int, cu::Stream>> all;
};

// Never destroyed, since a session may outlast static objects.
GivenStreams& given_streams() {
  static auto* const streams = new GivenStreams;
  return *streams;
}

/// Of the run that this thread is making. A copy that waits would come before its work.
enum class RunState { kOrdinary, kCaptured, kSpoiled };
thread_local RunState run_state = RunState::kOrdinary;

/// Four sizes to each doubling, so that a cache that grows by a token mostly finds its last block.
std::size_t block_bytes(std::size_t bytes) {
  const std::size_t step = std::max<std::size_t>(std::bit_floor(bytes) / 4, 512);
  return (bytes + step - 1) / step * step;
}

}  // namespace

// A block serves sizes down to half its own. So a new one stands in for an idle one within that
// range, which is freed: tensors that grow leave no trail, and sizes that recur settle.
Pool::Block Pool::take(std::size_t bytes) {
  const auto next = idle_.lower_bound(bytes);
  if (next != idle_.end() && next->first / 2 <= bytes) {
    return std::move(idle_.extract(next).mapped());
  }
  const runtime::RelaxedCaptureScope relaxed;
  if (!is_capturing_ && next != idle_.begin() && std::prev(next)->first >= bytes / 2) {
    idle_.erase(std::prev(next));
  }
  try {
    return {runtime::allocate(gpu_, bytes), bytes};
  } catch (const Error&) {
    if (idle_.empty() || is_capturing_) throw;
    idle_.clear();
    return {runtime::allocate(gpu_, bytes), bytes};
  }
}

void* Pool::allocate(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  const std::lock_guard lock(mutex_);
  Block block = take(reuses_ ? block_bytes(bytes) : bytes);
  block.is_captured = is_capturing_;
  void* data = block.memory.get();
  lent_.emplace(data, std::move(block));
  return data;
}

void Pool::release(void* data) {
  const std::lock_guard lock(mutex_);
  auto found = lent_.extract(data);
  if (!found || !reuses_) return;
  Block& block = found.mapped();
  (block.is_captured ? retired_ : idle_).emplace(block.bytes, std::move(block));
}

void Pool::set_capturing(bool capturing) {
  const std::lock_guard lock(mutex_);
  is_capturing_ = capturing;
  if (!capturing) return;
  for (auto& [data, block] : lent_) block.is_captured = true;
}

void Pool::stop_reusing() {
  const std::lock_guard lock(mutex_);
  reuses_ = false;
  idle_.clear();
  retired_.clear();
}

Queue::Queue(int gpu, std::optional<void*> given)
    : gpu_(gpu), pool_(std::make_shared<Pool>(gpu)), stream_(given.value_or(nullptr)) {
  const ContextScope scope(primary_context(gpu_), gpu_, stream_);
  if (given) {
    const std::lock_guard lock(given_streams().mutex);
    given_streams().all.emplace(gpu_, stream_);
  } else {
    own_stream_ = new_blocking_stream();
    stream_ = own_stream_.get();
  }
}

Queue::~Queue() {
  capture_.reset();
  pool_->stop_reusing();
  if (own_stream_) return;
  GivenStreams& given = given_streams();
  const std::lock_guard lock(given.mutex);
  given.all.erase(given.all.find({gpu_, stream_}));
}

void Queue::start_run(std::optional<int> graph) {
  const ContextScope scope(primary_context(gpu_));
  // The runtime does not end a run that an exception left.
  capture_.reset();
  const bool caller_captures = !own_stream_ && is_being_captured(stream_);
  if (graph && !caller_captures && !has_graph(*graph)) {
    capture_ = std::make_unique<runtime::Capture>();
    capture_id_ = *graph;
  }
  const bool is_captured = caller_captures || capture_;
  pool_->set_capturing(is_captured);
  run_state = is_captured ? RunState::kCaptured : RunState::kOrdinary;
}

void Queue::end_run(bool is_whole, bool waits) {
  const bool is_spoiled = std::exchange(run_state, RunState::kOrdinary) == RunState::kSpoiled;
  pool_->set_capturing(false);
  if (!capture_) {
    if (waits && own_stream_) wait();
    return;
  }
  const ContextScope scope(primary_context(gpu_));
  const std::shared_ptr<void> graph = std::exchange(capture_, nullptr)->finish();
  if (!is_whole || is_spoiled) return;
  const StreamFunctions& api = stream_functions();
  void* executable = nullptr;
  check(api.instantiate(&executable, graph.get(), 0), "instantiating the CUDA graph");
  {
    const std::lock_guard lock(graphs_mutex_);
    graphs_[capture_id_] = {executable, api.destroy_executable};
  }
  replay(capture_id_);
}

bool Queue::has_graph(int id) const {
  const std::lock_guard lock(graphs_mutex_);
  return graphs_.contains(id);
}

void Queue::replay(int id) {
  const ContextScope scope(primary_context(gpu_), gpu_, stream_);
  {
    const std::lock_guard lock(graphs_mutex_);
    check(stream_functions().launch(graphs_.at(id).get(), stream_), "replaying the CUDA graph");
  }
  if (own_stream_) wait();
}

void Queue::wait() const { runtime::wait_for_stream(gpu_, stream_); }

void Queue::copy(void* to, const void* from, std::size_t bytes, void* stream) const {
  const ContextScope scope(primary_context(gpu_), gpu_, stream);
  check(stream_functions().copy(to, from, bytes, stream), "copying on the GPU");
}

void copy_and_wait(int gpu, void* to, const void* from, std::size_t bytes, void* stream) {
  if (run_state != RunState::kOrdinary) {
    run_state = RunState::kSpoiled;
    support::refuse("a run that is captured in a CUDA graph cannot copy its inputs or outputs; ",
                    "bind them all to memory of cuda:", gpu,
                    ", or set the run option gpu_graph_id to -1");
  }
  if (bytes == 0 || to == from) return;
  const ContextScope scope(primary_context(gpu));
  if (stream == nullptr) {
    const std::lock_guard lock(given_streams().mutex);
    for (const auto& [owner, given] : given_streams().all) {
      if (owner == gpu && !is_being_captured(given)) runtime::wait_for_stream(gpu, given);
    }
  }
  check(stream_functions().copy(to, from, bytes, stream), "copying a tensor");
  runtime::wait_for_stream(gpu, stream);
}

}  // namespace treadle::onnx
