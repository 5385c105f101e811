// The part of ONNX Runtime's C ABI that the plugin uses, declared here so that building needs none
// of its files. Its tables and structs only grow at the end, so these serve every later release.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>

namespace treadle::onnx::ort {

/// ONNX Runtime 1.26, the first in which a plugin can capture graphs.
inline constexpr std::uint32_t kVersion = 26;

// Known only by their addresses. A null Status is success.
struct Attribute;
struct Claims;
struct Definition;
struct DefinitionBuilder;
struct Graph;
struct Hardware;
struct KernelContext;
struct Logger;
struct MemoryInfo;
struct Node;
struct Offer;
struct Pairs;
struct Place;
struct Registry;
struct RunOptions;
struct SessionOptions;
struct Status;
struct Stream;
struct TensorInfo;
struct TypeInfo;
struct Value;
struct ValueInfo;

enum class Code : int { kFail = 1, kInvalidArgument = 2, kNotImplemented = 9 };
enum class AttributeType : int { kInteger = 1, kReal = 3, kText = 5 };
/// Of hardware and of memory alike.
enum class Kind : int { kCpu = 0, kGpu = 1 };
enum class MemoryType : int { kDefault = 0 };
enum class AllocatorType : int { kDevice = 0 };
/// Where a registered kernel has an input or an output, if not on its provider's device.
enum class HostSide : int { kInput = -2, kOutput = -1 };
enum class Severity : int { kWarning = 2 };

/// What `CreateEpFactories` is given.
struct Root {
  /// Null if the runtime is older than `version`.
  void* const* (*functions)(std::uint32_t version);
  const char* (*release)();
};

// The structs that a plugin fills in. Null stands for a function that it does not offer, and each
// ends in more of those, for what later releases add.
template <std::size_t kCount>
using Absent = std::array<void*, kCount>;

/// OrtAllocator.
struct Allocator {
  std::uint32_t version = kVersion;
  void* (*allocate)(Allocator*, std::size_t bytes) = nullptr;
  void (*release)(Allocator*, void* data) = nullptr;
  const MemoryInfo* (*info)(const Allocator*) = nullptr;
  void* (*reserve)(Allocator*, std::size_t bytes) = nullptr;
  Absent<16> rest = {};
};

/// OrtDataTransferImpl.
struct Transfer {
  std::uint32_t version = kVersion;
  void (*destroy)(Transfer*) = nullptr;
  bool (*can_copy)(const Transfer*, const Place* from, const Place* to) = nullptr;
  Status* (*copy)(Transfer*, const Value** from, Value** to, Stream** streams,
                  std::size_t count) = nullptr;
  Absent<16> rest = {};
};

/// OrtNodeComputeInfo.
struct Kernel {
  std::uint32_t version = kVersion;
  Status* (*create_state)(Kernel*, void* context, void** state) = nullptr;
  Status* (*compute)(Kernel*, void* state, KernelContext*) = nullptr;
  void (*destroy_state)(Kernel*, void* state) = nullptr;
  Absent<16> rest = {};
};

/// OrtKernelImpl.
struct RegisteredKernel {
  std::uint32_t version = kVersion;
  std::uint32_t flags = 0;
  Status* (*compute)(RegisteredKernel*, KernelContext*) = nullptr;
  void (*destroy)(RegisteredKernel*) = nullptr;
  Absent<16> rest = {};
};

using KernelMaker = Status* (*)(void* state, const void* node, RegisteredKernel**);

/// OrtEp.
struct Provider {
  std::uint32_t version = kVersion;
  const char* (*name)(const Provider*) = nullptr;
  Status* (*claim)(Provider*, const Graph*, Claims*) = nullptr;
  Status* (*compile)(Provider*, const Graph** graphs, const Node** fused, std::size_t count,
                     Kernel** kernels, Node** saved) = nullptr;
  void (*destroy_kernels)(Provider*, Kernel** kernels, std::size_t count) = nullptr;
  Absent<3> layouts_and_options = {};
  Status* (*start_run)(Provider*, const RunOptions*) = nullptr;
  Status* (*end_run)(Provider*, const RunOptions*, bool waits) = nullptr;
  Status* (*create_allocator)(Provider*, const MemoryInfo*, Allocator**) = nullptr;
  Absent<2> streams_and_saved_models = {};
  Status* (*registry)(Provider*, const Registry**) = nullptr;
  Status* (*allows_concurrent_runs)(Provider*, bool*) = nullptr;
  Status* (*wait)(Provider*) = nullptr;
  Absent<1> profiler = {};
  bool (*captures_graphs)(const Provider*) = nullptr;
  bool (*has_graph)(const Provider*, int id) = nullptr;
  Status* (*replay_graph)(Provider*, int id) = nullptr;
  Absent<32> rest = {};
};

/// OrtEpFactory.
struct Factory {
  std::uint32_t version = kVersion;
  const char* (*name)(const Factory*) = nullptr;
  const char* (*vendor)(const Factory*) = nullptr;
  Status* (*offer_devices)(Factory*, const Hardware* const* found, std::size_t found_count,
                           Offer** offers, std::size_t most, std::size_t* count) = nullptr;
  Status* (*create_provider)(Factory*, const Hardware* const* devices, const Pairs* const* metadata,
                             std::size_t count, const SessionOptions*, const Logger*,
                             Provider**) = nullptr;
  void (*destroy_provider)(Factory*, Provider*) = nullptr;
  std::uint32_t (*vendor_id)(const Factory*) = nullptr;
  const char* (*release)(const Factory*) = nullptr;
  Absent<1> saved_models = {};
  Status* (*create_allocator)(Factory*, const MemoryInfo*, const Pairs*, Allocator**) = nullptr;
  void (*destroy_allocator)(Factory*, Allocator*) = nullptr;
  Status* (*create_transfer)(Factory*, Transfer**) = nullptr;
  bool (*offers_streams)(const Factory*) = nullptr;
  Absent<32> rest = {};
};

/// X(place in OrtApi, member, result, parameters).
// clang-format off
#define TREADLE_ORT_FUNCTIONS(X)                                                                   \
  X(0, create_status, Status*, (Code, const char* message))                                        \
  X(2, message_of, const char*, (const Status*))                                                   \
  X(51, data_of, Status*, (const Value*, void** data))                                             \
  X(55, tensor_info, Status*, (const TypeInfo*, const TensorInfo**))                               \
  X(60, element_type, Status*, (const TensorInfo*, int* type))                                     \
  X(72, memory_id, Status*, (const MemoryInfo*, int* id))                                          \
  X(90, input, Status*, (const KernelContext*, std::size_t index, const Value**))                  \
  X(91, output, Status*,                                                                           \
    (KernelContext*, std::size_t index, const std::int64_t* dims, std::size_t rank, Value**))      \
  X(93, destroy_status, void, (Status*))                                                           \
  X(193, compute_stream, Status*, (const KernelContext*, void** stream))                           \
  X(247, log, Status*,                                                                             \
    (const Logger*, Severity, const char* message, const char* file, int line,                     \
     const char* function))                                                                        \
  X(272, read_attribute, Status*,                                                                  \
    (const Attribute*, AttributeType, void* data, std::size_t capacity, std::size_t* bytes))       \
  X(289, value_name, Status*, (const ValueInfo*, const char**))                                    \
  X(290, value_type, Status*, (const ValueInfo*, const TypeInfo**))                                \
  X(295, create_pairs, void, (Pairs**))                                                            \
  X(296, add_pair, void, (Pairs*, const char* key, const char* value))                             \
  X(297, find_pair, const char*, (const Pairs*, const char* key))                                  \
  X(298, list_pairs, void,                                                                         \
    (const Pairs*, const char* const** keys, const char* const** values, std::size_t* count))      \
  X(300, destroy_pairs, void, (Pairs*))                                                            \
  X(307, hardware_kind, Kind, (const Hardware*))                                                   \
  X(317, provider_functions, void* const*, ())                                                     \
  X(318, bytes_of, Status*, (const Value*, std::size_t*))                                          \
  X(320, create_memory_info, Status*,                                                              \
    (const char* name, Kind, std::uint32_t vendor, std::int32_t id, MemoryType,                    \
     std::size_t alignment, AllocatorType, MemoryInfo**))                                          \
  X(344, node_count, Status*, (const Graph*, std::size_t*))                                        \
  X(345, nodes, Status*, (const Graph*, const Node**, std::size_t count))                          \
  X(349, node_name, Status*, (const Node*, const char**))                                          \
  X(350, node_operator, Status*, (const Node*, const char**))                                      \
  X(351, node_domain, Status*, (const Node*, const char**))                                        \
  X(352, node_version, Status*, (const Node*, int*))                                               \
  X(353, input_count, Status*, (const Node*, std::size_t*))                                        \
  X(354, inputs, Status*, (const Node*, const ValueInfo**, std::size_t count))                     \
  X(355, output_count, Status*, (const Node*, std::size_t*))                                       \
  X(356, outputs, Status*, (const Node*, const ValueInfo**, std::size_t count))                    \
  X(357, captured_count, Status*, (const Node*, std::size_t*))                                     \
  X(358, captured, Status*, (const Node*, const ValueInfo**, std::size_t count))                   \
  X(359, attribute_count, Status*, (const Node*, std::size_t*))                                    \
  X(360, attributes, Status*, (const Node*, const Attribute**, std::size_t count))                 \
  X(363, attribute_type, Status*, (const Attribute*, AttributeType*))                              \
  X(364, attribute_name, Status*, (const Attribute*, const char**))                                \
  X(368, node_provider, Status*, (const Node*, const char**))                                      \
  X(373, run_option, const char*, (const RunOptions*, const char* key))                            \
  X(379, session_options, Status*, (const SessionOptions*, Pairs**))                               \
  X(384, stream_handle, void*, (Stream*))                                                          \
  X(414, shape_of, Status*,                                                                        \
    (const Value*, int* type, const std::int64_t** dims, std::size_t* rank))

/// The same for OrtEpApi.
#define TREADLE_ORT_PROVIDER_FUNCTIONS(X)                                                          \
  X(0, create_offer, Status*,                                                                      \
    (Factory*, const Hardware*, const Pairs* metadata, const Pairs* options, Offer**))             \
  X(2, claim_as_one, Status*,                                                                      \
    (Claims*, const Node* const* nodes, std::size_t count, const void* options))                   \
  X(5, add_memory, Status*, (Offer*, const MemoryInfo*))                                           \
  X(7, place_of, const Place*, (const Value*))                                                     \
  X(9, place_kind, Kind, (const Place*))                                                           \
  X(11, place_vendor, std::uint32_t, (const Place*))                                               \
  X(12, place_id, std::uint32_t, (const Place*))                                                   \
  X(16, create_hardware, Status*,                                                                  \
    (Kind, std::uint32_t vendor, std::uint32_t id, const char* vendor_name, const Pairs* metadata, \
     Hardware**))                                                                                  \
  X(18, create_registry, Status*, (Registry**))                                                    \
  X(20, register_kernel, Status*, (Registry*, const Definition*, KernelMaker, void* state))        \
  X(21, create_builder, Status*, (DefinitionBuilder**))                                            \
  X(22, destroy_builder, void, (DefinitionBuilder*))                                               \
  X(23, define_operator, Status*, (DefinitionBuilder*, const char*))                               \
  X(24, define_domain, Status*, (DefinitionBuilder*, const char*))                                 \
  X(25, define_versions, Status*, (DefinitionBuilder*, int first, int last))                       \
  X(26, define_provider, Status*, (DefinitionBuilder*, const char*))                               \
  X(27, define_input, Status*, (DefinitionBuilder*, std::size_t index, HostSide))                  \
  X(28, define_output, Status*, (DefinitionBuilder*, std::size_t index, HostSide))                 \
  X(32, build_definition, Status*, (DefinitionBuilder*, Definition**))                             \
  X(33, destroy_definition, void, (Definition*))
// clang-format on

struct Api {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define TREADLE_MEMBER(place, member, Result, parameters) Result(*member) parameters = nullptr;
  TREADLE_ORT_FUNCTIONS(TREADLE_MEMBER)
  TREADLE_ORT_PROVIDER_FUNCTIONS(TREADLE_MEMBER)
#undef TREADLE_MEMBER
};

/// Makes `api` that runtime's. Returns a failure if it is too old, or if `api` is another's.
Status* connect(const Root& root);

const Api& api();

/// Throws Error with the message of a failure.
void check(Status* status);

Status* status_of(const std::exception& error);

/// Runs the body of a function that the runtime calls, which no exception may leave.
template <class Body>
Status* guarded(const Body& body) {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return status_of(error);
  }
}

template <class Object>
using Owned = std::unique_ptr<Object, void (*)(Object*)>;

/// Calls a function that gives its one result through its last parameter.
template <class Object, class Result>
Result get(Status* (*function)(const Object*, Result*), const Object* object) {
  Result result = {};
  check(function(object, &result));
  return result;
}

}  // namespace treadle::onnx::ort
