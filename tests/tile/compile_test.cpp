#include "harness.h"
#include "runtime/cubin_cache.h"

namespace treadle::tile {
namespace {

// This needs no GPU, so with TREADLE_TEST_DEVICE=cuda it checks the inline PTX on any machine.
TEST(TestKernels, Compile) {
  for (const auto& [name, text] : kernel_files()) {
    if (!name.ends_with(".cuh")) continue;
    EXPECT_TRUE(runtime::cached_cubin(source_of(text)).starts_with("\177ELF")) << name;
  }
}

}  // namespace
}  // namespace treadle::tile
