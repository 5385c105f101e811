#include "gpu.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "runtime/capture.h"
#include "runtime/context.h"
#include "runtime/library.h"
#include "runtime/partition.h"
#include "support/text.h"
#include "treadle/system.h"

namespace treadle::cudnn {
namespace {

namespace cu = runtime::cu;
using runtime::check;

/// CUDA_KERNEL_NODE_PARAMS_v2.
struct KernelNode {
  cu::Function function = nullptr;
  unsigned grid[3] = {}, block[3] = {}, shared_bytes = 0;
  void** arguments = nullptr;
  void** extra = nullptr;
  void* kernel = nullptr;
  cu::Context context = nullptr;
};

/// Bound on first use, since nothing else in Treadle needs them.
struct GraphFunctions {
  cu::Result (*list_nodes)(void* graph, void** nodes, std::size_t* count) = nullptr;
  cu::Result (*add_child)(void** node, void* graph, void* const* dependencies, std::size_t count,
                          void* child) = nullptr;
  cu::Result (*child_of)(void* node, void** graph) = nullptr;
  cu::Result (*read_kernel)(void* node, KernelNode* launch) = nullptr;
  cu::Result (*write_kernel)(void* node, const KernelNode* launch) = nullptr;

  GraphFunctions() {
    const runtime::Library library(runtime::driver().path);
    library.bind(list_nodes, "cuGraphGetNodes");
    library.bind(add_child, "cuGraphAddChildGraphNode");
    library.bind(child_of, "cuGraphChildGraphNodeGetGraph");
    library.bind(read_kernel, "cuGraphKernelNodeGetParams_v2");
    library.bind(write_kernel, "cuGraphKernelNodeSetParams_v2");
  }
};

std::vector<void*> nodes_of(const GraphFunctions& api, void* graph) {
  std::size_t count = 0;
  check(api.list_nodes(graph, nullptr, &count), "reading the CUDA graph");
  std::vector<void*> nodes(count);
  if (count > 0) check(api.list_nodes(graph, nodes.data(), &count), "reading the CUDA graph");
  return nodes;
}

/// The nodes stay, since CUDA updates an instantiated graph only from the nodes it was made of.
/// A plan launches nothing but kernels.
void copy_launches(const GraphFunctions& api, void* from, void* to) {
  const std::vector<void*> sources = nodes_of(api, from);
  const std::vector<void*> targets = nodes_of(api, to);
  std::vector<KernelNode> launches(sources.size());
  bool are_alike = sources.size() == targets.size();
  for (std::size_t i = 0; are_alike && i < sources.size(); ++i) {
    KernelNode old;
    check(api.read_kernel(sources[i], &launches[i]), "reading a captured launch");
    are_alike =
        api.read_kernel(targets[i], &old) == cu::kSuccess && old.function == launches[i].function;
  }
  if (!are_alike)
    support::refuse(
        "the CUDA graph holds other kernels than this plan launches; populate a new one");
  for (std::size_t i = 0; i < targets.size(); ++i) {
    check(api.write_kernel(targets[i], &launches[i]), "updating the CUDA graph");
  }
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

int resolve_sms(Device device, int wanted) {
  if (device.kind == Device::Kind::kCpu) return runtime::kWholeGpu;
  const int present = runtime::sms_of_stream(device.index, nullptr);
  if (wanted <= 0) return present;
  return present == runtime::kWholeGpu ? wanted : std::min(wanted, present);
}

void capture_into(void* cuda_graph, bool replace, int device,
                  const std::function<void(void* stream)>& launch) {
  if (cuda_graph == nullptr)
    support::refuse("the CUDA graph is null; make one with cudaGraphCreate");
  static const GraphFunctions kApi;
  const runtime::ContextScope scope(runtime::primary_context(device));
  const std::vector<void*> nodes = nodes_of(kApi, cuda_graph);
  if (nodes.size() != (replace ? 1U : 0U)) {
    support::refuse("the CUDA graph has ", nodes.size(), " nodes; it must ",
                    replace ? "come from populate_cuda_graph" : "be empty");
  }
  runtime::Capture capture;
  launch(capture.stream());
  const std::shared_ptr<void> captured = capture.finish();
  if (replace) {
    void* child = nullptr;
    check(kApi.child_of(nodes[0], &child), "reading the CUDA graph's node");
    copy_launches(kApi, captured.get(), child);
    return;
  }
  void* node = nullptr;
  check(kApi.add_child(&node, cuda_graph, nullptr, 0, captured.get()), "adding to the CUDA graph");
}

}  // namespace treadle::cudnn
