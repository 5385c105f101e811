// A correct warp-specialised kernel, and the same kernel with faults planted in its text.
#include <thread>

#include "harness.h"
#include "matrix.h"

namespace treadle::tile {
namespace {

constexpr int kRows = 700;
constexpr int kBlocks = 6;
constexpr int kSteps = 5;
constexpr int kSeeds = 8;

const std::string& correct_kernel() { return kernel_files().at("pipeline.cuh"); }

testing::AssertionResult multiplies(const std::string& kernel, int swizzle = 128) {
  static const Matrix a = Matrix::random(kRows, 64 * kSteps, 3, 1);
  static const Matrix b = Matrix::random(64, 64 * kSteps, 3, 2);
  static const Matrix expected = a * b.transposed();
  const Buffer<u16> device_a(a.bits());
  const Buffer<u16> device_b(b.bits());
  const Buffer<float> c(kRows * 64, -1);
  Parameters parameters = {};
  parameters.maps[0] =
      encode(matrix_map(DataType::kBFloat16, kRows, a.columns, 64, 64, swizzle), device_a.data());
  parameters.maps[1] =
      encode(matrix_map(DataType::kBFloat16, 64, b.columns, 64, 64, 128), device_b.data());
  parameters.outputs[0] = c.data();
  parameters.count = kSteps;
  parameters.width = kRows;
  run(kernel, {.blocks = kBlocks, .threads = 384}, parameters);
  return same(c.read(), expected.values);
}

TEST(Pipeline, Multiplies) { EXPECT_TRUE(multiplies(correct_kernel())); }

TEST(Pipeline, RunsFromSeveralHostThreads) {
  std::vector<std::jthread> threads(4);
  for (auto& thread : threads) {
    thread = std::jthread([] { EXPECT_TRUE(multiplies(correct_kernel())); });
  }
}

class EmulatedPipeline : public Emulated {
 protected:
  static std::string planted(const std::string& right, const std::string& wrong) {
    std::string kernel = correct_kernel();
    return kernel.replace(kernel.find(right), right.size(), wrong);
  }

  /// Under every seed, and with no harm to the next launch.
  static void expect_report(const std::string& kernel, const std::string& pattern) {
    for (int seed = 0; seed < kSeeds; ++seed) {
      set_seed(seed);
      EXPECT_TRUE(matches(error_of([&] { multiplies(kernel); }), pattern));
    }
    EXPECT_TRUE(multiplies(correct_kernel()));
  }

  static void expect_wrong_result(const std::string& kernel, int swizzle = 128) {
    for (int seed = 0; seed < kSeeds; ++seed) {
      set_seed(seed);
      EXPECT_FALSE(multiplies(kernel, swizzle)) << "seed " << seed;
    }
  }
};

TEST_F(EmulatedPipeline, IsRightUnderEverySchedule) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    set_seed(seed);
    EXPECT_TRUE(multiplies(correct_kernel())) << "seed " << seed;
  }
}

TEST_F(EmulatedPipeline, CountsItsWork) {
  const std::map<std::string, int> expected = {{"launches", 1},
                                               {"allocations", 3},
                                               {"wgmmas", kBlocks * 2 * kSteps * 4},
                                               {"tma_bytes", kBlocks * kSteps * 3 * 64 * 64 * 2}};
  std::map<std::string, std::int64_t> before;
  for (const auto& [name, count] : expected) before[name] = counter(name.c_str());
  EXPECT_TRUE(multiplies(correct_kernel()));
  for (const auto& [name, count] : expected) {
    EXPECT_EQ(counter(name.c_str()) - before[name], count) << name;
  }
  EXPECT_EQ(counter("no such counter"), -1);
}

TEST_F(EmulatedPipeline, CatchesABarrierCountThatIsTooHigh) {
  expect_report(planted("initialise(kConsumerWarps)", "initialise(kConsumerWarps + 1)"),
                "deadlock:.*block 0, warp 0: 1 thread waits for the mbarrier at 0xc408, whose "
                "phase 0 lacks 1 of 9 arrivals");
}

TEST_F(EmulatedPipeline, CatchesABarrierCountThatIsTooLow) {
  expect_report(planted("initialise(kConsumerWarps)", "initialise(2)"),
                "warp [0-9]+.*(too many arrivals on the mbarrier at 0xc4[01]8|race: TMA load)");
}

TEST_F(EmulatedPipeline, CatchesAWrongByteCount) {
  expect_report(planted("kTilesPerStage * Tile::kBytes", "kTilesPerStage * Tile::kBytes + 16"),
                "deadlock:.*warp 4-11: 256 threads wait for the mbarrier at 0xc400.* 16 bytes");
}

TEST_F(EmulatedPipeline, CatchesAMissingWaitForALoad) {
  expect_report(planted("ring.wait_full(at);", ""),
                "race: (wgmma reads|TMA load writes) shared address 0x[0-9a-f]+ while");
}

TEST_F(EmulatedPipeline, CatchesAMissingWaitForTheTensorCores) {
  // The last step's product is stored before it has landed.
  std::string kernel = planted("wgmma_wait<0>();", "if (step + 1 < p.count) wgmma_wait<0>();");
  expect_report(kernel, "warp [0-9]+, lane [0-9]+: exits without waiting for its wgmma");
  const std::string call = "consume(p, tiles, ring, warp - 4);";
  expect_wrong_result(kernel.insert(kernel.find(call) + call.size(), "wgmma_wait<0>();"));
}

TEST_F(EmulatedPipeline, CatchesAWrongSwizzle) {
  // In the descriptor, where mode 2 is the 64-byte swizzle; then in the tensor map.
  expect_wrong_result(
      planted("b.descriptor_along_columns(k)", "b.descriptor_along_columns(k) + (1ULL << 62)"));
  expect_wrong_result(correct_kernel(), 0);
}

TEST_F(EmulatedPipeline, CatchesAStageReleasedTooEarly) {
  expect_report(planted("wgmma_wait<0>();\n    release();", "release(); wgmma_wait<0>();"),
                "race: TMA load writes shared address 0x[0-9a-f]+ while a wgmma is still reading");
}

TEST_F(EmulatedPipeline, CatchesAStorePastTheEndOfATensor) {
  expect_report(planted("row < p.width", "row <= p.width"),
                "block 5, warp 7, lane 1[6-9]: a store of 4 bytes at 0x[0-9a-f]+ is outside every "
                "tensor: it is at byte 1792[0-9]+ of the nearest, which has 179200 bytes");
}

TEST_F(EmulatedPipeline, CatchesRegisterRequestsThatCannotAllBeMet) {
  expect_report(planted("grow_registers<232>", "grow_registers<240>"),
                "deadlock:.*setmaxnreg to raise 168 registers to 240, with 56 in the pool");
}

}  // namespace
}  // namespace treadle::tile
