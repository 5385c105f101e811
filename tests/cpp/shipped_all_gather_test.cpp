// The exchange between GPUs, through the real compiler.
#include <gtest/gtest.h>

#include "engines/all_gather/engines.h"
#include "shipped.h"

namespace treadle::engines {
namespace {

TEST(ShippedAllGather, CompilesWithoutFaults) {
  for (const int capability : {80, 90}) {
    shipped::expect_no_faults("all_gather", all_gather_source(capability));
  }
}

}  // namespace
}  // namespace treadle::engines
