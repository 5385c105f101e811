#include "provider.h"

#include <atomic>
#include <charconv>
#include <set>
#include <string_view>

#include "allocator.h"
#include "copies.h"
#include "operators.h"
#include "support/text.h"

namespace treadle::onnx {
namespace {

struct SessionProvider : ort::Provider {
  Session session;
  const ort::Logger* logger = nullptr;
  bool uses_graphs = false;
  /// The runtime asks about a graph more than once.
  std::set<std::string> warnings;
  /// A run has done all its work when they are equal.
  std::size_t kernels = 0;
  std::atomic<std::size_t> kernels_run = 0;
};

struct NodeKernel : ort::Kernel {
  SessionProvider* provider = nullptr;
  /// The runtime's own messages name only the node that it made of ours.
  std::string label;
  Operator run;
};

SessionProvider& own(ort::Provider* provider) { return *static_cast<SessionProvider*>(provider); }

const SessionProvider& own(const ort::Provider* provider) {
  return *static_cast<const SessionProvider*>(provider);
}

std::string label_of(const Node& node) {
  return node.name.empty()
             ? support::concat("the ", node.op, " that makes '", node.output(0).name, "'")
             : support::concat(node.op, " '", node.name, "'");
}

template <class Number>
Number parse(std::string_view text, std::string_view option) {
  Number number = 0;
  const char* end = text.data() + text.size();
  if (const auto [last, error] = std::from_chars(text.data(), end, number);
      error != std::errc() || last != end) {
    support::refuse("the option ", option, " is \"", text, "\"; it must be a decimal integer");
  }
  return number;
}

struct ProviderOptions {
  bool uses_graphs = false;
  std::optional<void*> stream;
};

ProviderOptions read_options(const ort::SessionOptions* session, Device device) {
  constexpr std::string_view kPrefix = "ep.treadleexecutionprovider.";
  const ort::Api& api = ort::api();
  const ort::Owned<ort::Pairs> entries(ort::get(api.session_options, session), api.destroy_pairs);
  const char* const* keys = nullptr;
  const char* const* values = nullptr;
  std::size_t count = 0;
  api.list_pairs(entries.get(), &keys, &values, &count);

  ProviderOptions options;
  for (std::size_t i = 0; i < count; ++i) {
    std::string_view key = keys[i];
    if (!key.starts_with(kPrefix)) continue;
    key.remove_prefix(kPrefix.size());
    if (key == "enable_cuda_graph") {
      options.uses_graphs = parse<int>(values[i], key) != 0;
    } else if (key == "stream") {
      options.stream = reinterpret_cast<void*>(parse<std::uintptr_t>(values[i], key));
    } else if (key != "device_id") {
      support::refuse("Treadle has no option \"", key,
                      "\"; it has device_id, enable_cuda_graph and stream");
    } else if (parse<int>(values[i], key) != device.index) {
      // The runtime has already chosen by it, where it is given the provider's name.
      support::refuse("device_id is ", values[i], " but the device is number ", device.index);
    }
  }
  return options;
}

/// Warns of a node that is not served although its operator is.
bool takes(SessionProvider& provider, const Node& node) {
  if (node.is_taken || (node.op != kAttention && node.op != kScatter)) return false;
  const auto reason = node.op == kAttention ? decline_attention(node)
                                            : decline_scatter(node, provider.session.device);
  if (!reason) return true;
  const auto [warning, is_new] = provider.warnings.insert(
      support::concat("Treadle leaves ", label_of(node), " to another provider: ", *reason));
  if (is_new) {
    ort::check(ort::api().log(provider.logger, ort::Severity::kWarning, warning->c_str(), "treadle",
                              0, ""));
  }
  return false;
}

/// Each node alone, but for the two scatters of a KV cache, which then take one launch.
void claim_nodes(SessionProvider& provider, const ort::Graph* graph, ort::Claims* claims) {
  const std::vector<Node> nodes = nodes_of(graph);
  std::map<std::string, std::set<const Node*>> readers;
  for (const Node& node : nodes) {
    for (const Port& input : node.inputs) readers[input.name].insert(&node);
    for (const Port& input : node.captured) readers[input.name].insert(&node);
  }
  std::vector<std::vector<const ort::Node*>> groups;
  // With the same readers neither scatter depends on the other, and joining them makes no cycle.
  std::map<std::set<const Node*>, std::pair<const Node*, std::size_t>> unpaired;
  for (const Node& node : nodes) {
    if (!takes(provider, node)) continue;
    const std::set<const Node*>& own_readers = readers[node.output(0).name];
    if (node.op == kScatter && !own_readers.empty()) {
      const auto [other, is_first] = unpaired.try_emplace(own_readers, &node, groups.size());
      if (!is_first && scatter_alike(*other->second.first, node)) {
        groups[other->second.second].push_back(node.handle);
        unpaired.erase(other);
        continue;
      }
    }
    groups.push_back({node.handle});
  }
  for (const auto& group : groups) {
    ort::check(ort::api().claim_as_one(claims, group.data(), group.size(), nullptr));
  }
}

ort::Status* compute(ort::Kernel* self, void* /*state*/, ort::KernelContext* context) {
  const auto& kernel = *static_cast<NodeKernel*>(self);
  return ort::guarded([&] {
    try {
      kernel.run(Call(kernel.provider->session, context));
    } catch (const InvalidArgument& error) {
      support::refuse(kernel.label, ": ", error.what());
    }
    ++kernel.provider->kernels_run;
  });
}

ort::Kernel* new_kernel(SessionProvider& provider, const ort::Graph* graph, const Node& fused) {
  const std::vector<Node> nodes = nodes_of(graph);
  auto kernel = std::make_unique<NodeKernel>();
  kernel->provider = &provider;
  kernel->label = label_of(nodes.front());
  if (nodes.size() == 2) kernel->label += " or " + label_of(nodes.back());
  kernel->run = nodes.front().op == kAttention ? attention_operator(nodes.front(), fused)
                                               : scatter_operator(nodes, fused);
  kernel->create_state = [](ort::Kernel* self, void* /*context*/, void** state) -> ort::Status* {
    *state = self;
    return nullptr;
  };
  kernel->compute = compute;
  kernel->destroy_state = [](ort::Kernel* /*self*/, void* /*state*/) {};
  ++provider.kernels;
  return kernel.release();
}

std::optional<int> graph_id_of(const SessionProvider& provider, const ort::RunOptions* options) {
  if (!provider.uses_graphs) return std::nullopt;
  constexpr const char* kKey = "gpu_graph_id";
  const char* text = options == nullptr ? nullptr : ort::api().run_option(options, kKey);
  const int id = text == nullptr || *text == '\0' ? 0 : parse<int>(text, kKey);
  return id == -1 ? std::nullopt : std::optional(id);
}

void add_gpu_functions(ort::Provider& provider) {
  provider.start_run = [](ort::Provider* self, const ort::RunOptions* options) {
    own(self).kernels_run = 0;
    return ort::guarded(
        [&] { own(self).session.queue->start_run(graph_id_of(own(self), options)); });
  };
  provider.end_run = [](ort::Provider* self, const ort::RunOptions* /*options*/, bool waits) {
    const bool is_whole = own(self).kernels_run == own(self).kernels;
    return ort::guarded([&] { own(self).session.queue->end_run(is_whole, waits); });
  };
  provider.create_allocator = [](ort::Provider* self, const ort::MemoryInfo* /*memory*/,
                                 ort::Allocator** made) {
    const Session& session = own(self).session;
    return ort::guarded(
        [&] { *made = new_allocator(session.device.index, session.queue->pool()); });
  };
  provider.registry = [](ort::Provider* /*self*/, const ort::Registry** kernels) {
    return ort::guarded([&] { *kernels = copy_kernels(); });
  };
  // The runs would take turns on the stream anyway, and a capture must hold just one.
  provider.allows_concurrent_runs = [](ort::Provider* /*self*/, bool* allows) -> ort::Status* {
    *allows = false;
    return nullptr;
  };
  provider.wait = [](ort::Provider* self) {
    return ort::guarded([&] { own(self).session.queue->wait(); });
  };
  provider.captures_graphs = [](const ort::Provider* self) { return own(self).uses_graphs; };
  provider.has_graph = [](const ort::Provider* self, int id) {
    return own(self).session.queue->has_graph(id);
  };
  provider.replay_graph = [](ort::Provider* self, int id) {
    return ort::guarded([&] { own(self).session.queue->replay(id); });
  };
}

}  // namespace

ort::Provider* new_provider(Device device, const ort::SessionOptions* options,
                            const ort::Logger* logger) {
  const ProviderOptions chosen = read_options(options, device);
  auto provider = std::make_unique<SessionProvider>();
  provider->session.device = device;
  provider->logger = logger;
  provider->uses_graphs = chosen.uses_graphs;
  provider->name = [](const ort::Provider* /*self*/) { return kProviderName; };
  provider->claim = [](ort::Provider* self, const ort::Graph* graph, ort::Claims* claims) {
    return ort::guarded([&] { claim_nodes(own(self), graph, claims); });
  };
  provider->compile = [](ort::Provider* self, const ort::Graph** graphs, const ort::Node** fused,
                         std::size_t count, ort::Kernel** kernels, ort::Node** /*saved*/) {
    return ort::guarded([&] {
      for (std::size_t i = 0; i < count; ++i) {
        kernels[i] = new_kernel(own(self), graphs[i], Node(fused[i]));
      }
    });
  };
  provider->destroy_kernels = [](ort::Provider* /*self*/, ort::Kernel** kernels,
                                 std::size_t count) {
    for (ort::Kernel* kernel : std::span(kernels, count)) delete static_cast<NodeKernel*>(kernel);
  };
  if (device.kind == Device::Kind::kCuda) {
    provider->session.queue = std::make_unique<Queue>(device.index, chosen.stream);
    add_gpu_functions(*provider);
  } else if (chosen.uses_graphs || chosen.stream) {
    support::refuse("the device is the CPU; a CUDA graph or a stream needs a GPU");
  }
  return provider.release();
}

void delete_provider(ort::Provider* provider) { delete static_cast<SessionProvider*>(provider); }

}  // namespace treadle::onnx
