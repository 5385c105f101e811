#include "gpu.h"

#include <memory>

#include "runtime/context.h"
#include "runtime/library.h"
#include "support/text.h"
#include "treadle/system.h"

namespace treadle::cudnn {
namespace {

namespace cu = runtime::cu;
using runtime::check;

/// Bound on first use, since nothing else in Treadle needs them.
struct GraphFunctions {
  cu::Result (*begin_capture)(cu::Stream stream, cu::CaptureMode mode) = nullptr;
  cu::Result (*end_capture)(cu::Stream stream, void** graph) = nullptr;
  cu::Result (*list_nodes)(void* graph, void** nodes, std::size_t* count) = nullptr;
  cu::Result (*add_child)(void** node, void* graph, void* const* dependencies, std::size_t count,
                          void* child) = nullptr;
  cu::Result (*destroy_node)(void* node) = nullptr;
  cu::Result (*destroy)(void* graph) = nullptr;

  GraphFunctions() {
    const runtime::Library library(runtime::driver().path);
    library.bind(begin_capture, "cuStreamBeginCapture_v2");
    library.bind(end_capture, "cuStreamEndCapture");
    library.bind(list_nodes, "cuGraphGetNodes");
    library.bind(add_child, "cuGraphAddChildGraphNode");
    library.bind(destroy_node, "cuGraphDestroyNode");
    library.bind(destroy, "cuGraphDestroy");
  }
};

using OwnedHandle = std::unique_ptr<void, cu::Result (*)(void*)>;

OwnedHandle capture(const GraphFunctions& api, const std::function<void(void*)>& launch) {
  constexpr unsigned kNonBlocking = 1;
  cu::Stream stream = nullptr;
  check(runtime::driver().create_stream(&stream, kNonBlocking), "creating a stream");
  const OwnedHandle owned_stream(stream, runtime::driver().destroy_stream);
  check(api.begin_capture(stream, cu::CaptureMode::kRelaxed), "starting a capture");
  void* graph = nullptr;
  try {
    launch(stream);
  } catch (...) {
    if (api.end_capture(stream, &graph) == cu::kSuccess) api.destroy(graph);
    throw;
  }
  check(api.end_capture(stream, &graph), "ending a capture");
  return {graph, api.destroy};
}

}  // namespace

Device resolve_device(DeviceChoice choice) {
  static const bool kHasGpu = cuda_device_count() > 0;
  if (choice.id < 0 || !kHasGpu) return Device::cpu();
  int index = 0;
  // A thread that has not used CUDA has no context, and the runtime would give it GPU 0.
  if (runtime::driver().current_device(&index) != cu::kSuccess) index = 0;
  return Device::cuda(index);
}

void capture_into(void* cuda_graph, bool replace, int device,
                  const std::function<void(void* stream)>& launch) {
  if (cuda_graph == nullptr)
    support::refuse("the CUDA graph is null; make one with cudaGraphCreate");
  static const GraphFunctions kApi;
  const runtime::ContextScope scope(runtime::primary_context(device));
  std::size_t count = 0;
  check(kApi.list_nodes(cuda_graph, nullptr, &count), "reading the CUDA graph");
  if (count != (replace ? 1 : 0)) {
    support::refuse("the CUDA graph has ", count, " nodes; it must ",
                    replace ? "come from populate_cuda_graph" : "be empty");
  }
  const OwnedHandle captured = capture(kApi, launch);
  void* node = nullptr;
  if (replace) {
    check(kApi.list_nodes(cuda_graph, &node, &count), "reading the CUDA graph");
    check(kApi.destroy_node(node), "removing the CUDA graph's node");
  }
  check(kApi.add_child(&node, cuda_graph, nullptr, 0, captured.get()), "adding to the CUDA graph");
}

}  // namespace treadle::cudnn
