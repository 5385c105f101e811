// What the handler needs to know of XLA's foreign function interface, so that building it takes no
// header of XLA's. A record that XLA makes is declared only as far as it is read.
// tests/xla/ffi_check.cpp compares every offset and number with the header in jaxlib.
#pragma once

#include <cstddef>
#include <cstdint>

namespace treadle::xla::ffi {

/// What is declared here is the same in versions 0.2 to 0.6.
inline constexpr int kMajorVersion = 0;
inline constexpr int kNewestMinorVersion = 6;

/// In `Extension::kind`: XLA asks for the handler's properties, and there is nothing to run.
inline constexpr int kPropertiesQuery = 1;
inline constexpr int kExecuteStage = 3;
inline constexpr int kTextAttribute = 4;
inline constexpr std::uint32_t kFitsCommandBuffers = 1;

enum class Code { kInvalidArgument = 3, kUnimplemented = 12, kInternal = 13 };

enum class Element {
  kBool = 1,
  kUInt8 = 6,
  kInt32 = 4,
  kInt64 = 5,
  kFloat16 = 10,
  kBFloat16 = 16,
  kFloat32 = 11,
  kFloat64 = 12,
};

/// Null for success. XLA frees one that a handler returns.
using Failure = void*;

struct Extension {
  std::size_t bytes;
  int kind;
  Extension* next;
};

/// How most records begin.
struct Head {
  std::size_t bytes;
  Extension* extension = nullptr;
};

struct Version {
  Head head;
  int major;
  int minor;
};

struct Properties {
  std::size_t bytes;
  Version version;
  std::uint32_t traits;
};

struct PropertiesQuery {
  Extension extension;
  Properties* answer;
};

struct FailureText {
  Head head;
  const char* message;
  Code code;
};

/// A question about the running call.
template <class Answer>
struct Query {
  Head head;
  void* context;
  Answer answer;
};

struct Functions {
  Head head;
  Version version;
  void* unused_first;
  Failure (*fail)(FailureText*);
  void* unused_after_fail[3];
  Failure (*stream)(Query<void*>*);
  void* unused_after_stream[12];
  Failure (*device)(Query<std::int32_t>*);
};

struct Buffer {
  Head head;
  Element element;
  void* data;
  std::int64_t rank;
  const std::int64_t* dims;
};

struct Buffers {
  Head head;
  std::int64_t count;
  const int* kinds;
  const Buffer* const* items;
};

struct Text {
  const char* data;
  std::size_t size;
};

struct Attributes {
  Head head;
  std::int64_t count;
  const int* kinds;
  const Text* const* names;
  const void* const* values;
};

struct Call {
  Head head;
  const Functions* functions;
  void* context;
  int stage;
  Buffers arguments;
  Buffers results;
  Attributes attributes;
};

}  // namespace treadle::xla::ffi
