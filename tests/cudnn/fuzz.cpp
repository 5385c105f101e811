// libFuzzer's target: reads, lowers and plans a serialised graph. See tools/fuzz_cudnn.sh.
#include <cstdlib>
#include <span>

#include "serialisation.h"

namespace {

namespace cudnn = treadle::cudnn;

void load(const cudnn::Bytes& bytes) {
  try {
    if (cudnn::encode(cudnn::decode(bytes)) != bytes) std::abort();
    cudnn::GenericGraph graph;
    graph.settings.device.id = -1;
    graph.deserialize(bytes);
    static_cast<void>(graph.print());
  } catch (const treadle::Error&) {
    return;
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  constexpr std::size_t kHeaderBytes = 24;
  constexpr std::size_t kChecksumBytes = 64;
  load({data, data + size});
  // Nearly every mutation breaks the checksum, so the payload also gets a new one.
  if (size < kHeaderBytes + kChecksumBytes) return 0;
  load(cudnn::seal(std::span(data, size - kChecksumBytes).subspan(kHeaderBytes)));
  return 0;
}
