// Treadle works in each GPU's primary context, the one that the CUDA runtime uses.
#pragma once

#include "runtime/driver.h"

namespace treadle::runtime {

/// Retained on first use and never released. Throws if there is no such GPU.
cu::Context primary_context(int device);

/// Makes a context current for its lifetime, unless it already is.
class ContextScope {
 public:
  explicit ContextScope(cu::Context context);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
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

/// Throws InvalidArgument if `stream` is not of `device`, whose primary context is `context`.
void check_stream(cu::Stream stream, int device, cu::Context context);

}  // namespace treadle::runtime
