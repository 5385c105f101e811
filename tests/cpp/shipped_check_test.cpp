// The check of shipped kernels catches what it is meant to.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "shipped.h"
#include "treadle/error.h"

namespace treadle::shipped {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

runtime::KernelSource source_with(const std::string& body) {
  return {"test",
          "extern \"C\" __global__ void __launch_bounds__(1024) test(volatile float* data) {" +
              body + "}",
          "sm_90a"};
}

TEST(ShippedKernelCheck, PassesACleanKernel) {
  EXPECT_THAT(faults_of(source_with("data[0] = 1;")), testing::IsEmpty());
}

TEST(ShippedKernelCheck, CatchesASpill) {
  // 1024 threads have 64 registers each.
  const auto source = source_with(R"(
    float held[128];
    #pragma unroll
    for (int i = 0; i < 128; ++i) held[i] = data[i + threadIdx.x];
    #pragma unroll
    for (int i = 0; i < 128; ++i) data[i + threadIdx.x] = held[127 - i];
  )");
  EXPECT_THAT(faults_of(source), ElementsAre(HasSubstr("bytes spill stores")));
}

TEST(ShippedKernelCheck, CatchesASerialisedWgmma) {
  // The accumulator is read while a product is in flight.
  const auto source = source_with(R"(
    const unsigned long long operand = *reinterpret_cast<volatile unsigned long long*>(data);
    float d[4] = {data[2], data[3], data[4], data[5]};
    asm volatile("wgmma.fence.sync.aligned;");
    #pragma unroll
    for (int i = 0; i < 2; ++i) {
      asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 "
                   "{%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                   : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(operand));
      data[i] = d[0];
    }
    asm volatile("wgmma.commit_group.sync.aligned;");
    asm volatile("wgmma.wait_group.sync.aligned 0;");
    for (int i = 0; i < 4; ++i) data[i] = d[i];
  )");
  EXPECT_THAT(faults_of(source), testing::Contains(HasSubstr("serialized")));
}

TEST(ShippedKernelCheck, AKernelThatPtxasMustRepairIsRefused) {
  const auto source = source_with(R"(
    const unsigned long long operand = *reinterpret_cast<volatile unsigned long long*>(data);
    float d[4] = {data[2], data[3], data[4], data[5]};
    asm volatile("wgmma.fence.sync.aligned;");
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 "
                 "{%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(operand));
    asm volatile("wgmma.commit_group.sync.aligned;");
    for (int i = 0; i < 4; ++i) data[i] = d[i];
  )");
  EXPECT_THAT([&] { faults_of(source); }, testing::ThrowsMessage<Error>(HasSubstr("in flight")));
}

TEST(ShippedKernelCheck, CatchesAWarning) {
  EXPECT_THAT(faults_of(source_with("int unused;")), ElementsAre(HasSubstr("unused")));
}

TEST(ShippedKernelCheck, RefusesALogWithoutPtxas) {
  EXPECT_THAT(faults_in(""), ElementsAre(HasSubstr("no account of spills")));
}

}  // namespace
}  // namespace treadle::shipped
