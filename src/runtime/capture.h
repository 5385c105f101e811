// Stream capture, for adapters that make CUDA graphs. Plans never use it.
#pragma once

#include <memory>

#include "runtime/driver.h"

namespace treadle::runtime {

/// A stream of the current context whose work goes into a CUDA graph. Other streams, the default
/// one among them, may be used meanwhile. Without `finish` the work is dropped.
class Capture {
 public:
  Capture();
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): the constructor has bound the driver's functions.
  ~Capture();

  [[nodiscard]] cu::Stream stream() const { return stream_.get(); }
  /// Returns the graph. Call it once.
  std::shared_ptr<void> finish();

 private:
  std::shared_ptr<void> stream_;
};

bool is_being_captured(cu::Stream stream);

}  // namespace treadle::runtime
