// Treadle works in each GPU's primary context, the one that the CUDA runtime uses. A green context
// is a part of that, and shares its kernels and memory.
#pragma once

#include "runtime/driver.h"

namespace treadle::runtime {

/// Retained on first use and never released. Throws if there is no such GPU.
cu::Context primary_context(int device);

/// For a default stream, the current context, which may be null.
cu::Context context_of(cu::Stream stream);

bool is_on_device(cu::Context context, int device);

/// Makes a context current for its lifetime, unless it already is.
class ContextScope {
 public:
  explicit ContextScope(cu::Context context);
  /// For work on a stream of `device`: makes `primary` current, unless a green context of that GPU
  /// is, whose own stream a default stream then means. Throws InvalidArgument for another GPU's.
  ContextScope(cu::Context primary, int device, cu::Stream stream);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  void push(cu::Context context);

  bool pushed_ = false;
};

/// Lets this thread set things up without invalidating a stream capture that is under way.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope();
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;
  ~RelaxedCaptureScope();

 private:
  cu::CaptureMode other_mode_ = cu::CaptureMode::kRelaxed;
};

}  // namespace treadle::runtime
