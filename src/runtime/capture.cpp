#include "runtime/capture.h"

#include <utility>

#include "runtime/library.h"

namespace treadle::runtime {
namespace {

struct CaptureFunctions {
  cu::Result (*status)(cu::Stream stream, int* status) = nullptr;
  cu::Result (*begin)(cu::Stream stream, cu::CaptureMode mode) = nullptr;
  cu::Result (*end)(cu::Stream stream, void** graph) = nullptr;
  cu::Result (*destroy_graph)(void* graph) = nullptr;

  CaptureFunctions() {
    const Library library(driver().path);
    library.bind(status, "cuStreamIsCapturing");
    library.bind(begin, "cuStreamBeginCapture_v2");
    library.bind(end, "cuStreamEndCapture");
    library.bind(destroy_graph, "cuGraphDestroy");
  }
};

const CaptureFunctions& capture_functions() {
  static const CaptureFunctions kFunctions;
  return kFunctions;
}

}  // namespace

Capture::Capture() {
  // Capturing a blocking stream would make every use of the default one an error.
  constexpr unsigned kNonBlocking = 1;
  cu::Stream stream = nullptr;
  check(driver().create_stream(&stream, kNonBlocking), "creating a stream");
  stream_ = {stream, driver().destroy_stream};
  check(capture_functions().begin(stream, cu::CaptureMode::kRelaxed), "starting a capture");
}

Capture::~Capture() {
  const CaptureFunctions& api = capture_functions();
  void* graph = nullptr;
  if (stream_ && api.end(stream_.get(), &graph) == cu::kSuccess) api.destroy_graph(graph);
}

std::shared_ptr<void> Capture::finish() {
  const std::shared_ptr<void> stream = std::exchange(stream_, nullptr);
  void* graph = nullptr;
  check(capture_functions().end(stream.get(), &graph), "ending a capture");
  return {graph, capture_functions().destroy_graph};
}

bool is_being_captured(cu::Stream stream) {
  int status = 0;
  if (stream != nullptr) {
    check(capture_functions().status(stream, &status), "asking about the stream");
  }
  return status != 0;
}

}  // namespace treadle::runtime
