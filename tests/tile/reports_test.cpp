// Each kind of faulty kernel that the emulator reports.
#include "harness.h"

namespace treadle::tile {
namespace {

/// Map 0 is a matrix of 8 x 64 that fills `words`, with a box of the same size and the 128-byte
/// swizzle. Map 1 claims twice the rows. The mbarrier counts one arrival.
constexpr const char* kBeforeBody = R"(
#include "tile/ptx/copy.cuh"
#include "tile/ptx/mbarrier.cuh"
#include "tile/ptx/tma.cuh"
#include "tile/tile.cuh"
using namespace treadle::tile;
extern "C" __global__ void test(const __grid_constant__ Parameters p) {
  u32* const words = static_cast<u32*>(p.outputs[0]);
  u32* const shared_words = reinterpret_cast<u32*>(shared_memory());
  const u32 shared = shared_address(shared_words);
  const u32 barrier = shared + 32768;
  const int thread = thread_index();
  const u64 operand = SharedTile<BFloat16, 64, 64>{shared}.descriptor_along_columns(0);
  float d[4];
  const auto multiply = [&](u64 b) {
    Wgmma<8>::from_shared<BFloat16, false, false>(d, operand, b, false);
    wgmma_commit();
    wgmma_wait<0>();
  };
  if (thread == 0) mbarrier_init(barrier, 1);
  sync_cluster();
)";

constexpr int kWords = 256;

std::vector<u32> run_body(const std::string& body, unsigned threads, unsigned cluster = 1) {
  const Buffer<u32> words(kWords, 7);
  Parameters parameters = {};
  parameters.outputs[0] = words.data();
  parameters.maps[0] = encode(matrix_map(DataType::kBFloat16, 8, 64, 8, 64, 128), words.data());
  parameters.maps[1] = encode(matrix_map(DataType::kBFloat16, 16, 64, 8, 64, 128), words.data());
  run(kBeforeBody + body + "}", {.blocks = cluster, .threads = threads, .cluster = cluster},
      parameters);
  return words.read();
}

struct Mistake {
  const char* name;
  const char* body;
  const char* report;
  unsigned threads = 1;
  unsigned cluster = 1;
};

void PrintTo(const Mistake& mistake, std::ostream* stream) { *stream << mistake.name; }

const std::vector<Mistake> kMemoryMistakes = {
    {"LoadBeforeATensor", "words[0] = words[-1];",
     "block 0, warp 0, lane 0: a load of 4 bytes .* at byte -4 of the nearest"},
    {"AtomicPastATensor", "atomic_add(reinterpret_cast<int*>(words + 256), 1);",
     "at byte 1024 of the nearest, which has 1024 bytes"},
    {"StorePastSharedMemory", "shared_words[16384 - 40 + thread] = 1;",
     "warp 1, lane 8: a store of 4 bytes at shared address 0x10400 is outside shared memory", 41},
    {"MisalignedVector",
     "struct alignas(16) Four { u32 v[4]; }; *reinterpret_cast<Four*>(words + 2) = {{1, 2, 3, 4}};",
     "misaligned: it needs a multiple of 16"},
    {"MatrixRowPastSharedMemory", "load_matrices(words, shared + 65536 - 496 + 16 * thread);",
     "lane 31: ldmatrix of 16 bytes at shared address 0x10400 is outside shared memory", 32},
    {"CopyPastATensor", "copy_async<16>(shared, words + 256);",
     "cp.async of 16 bytes .* outside every tensor"},
    {"AddressWithoutItsRank", "mbarrier_wait(barrier & 0xffffff, 1);",
     "block 1, .*0x8400 is outside shared memory: this block's begins at 0x1000400", 1, 2},
};

const std::vector<Mistake> kTmaMistakes = {
    {"MapLargerThanItsTensor", "tma_load(shared, p.maps[1], {0, 1, 0, 0, 0}, barrier);",
     "a TMA load of 128 bytes .* at byte 1024 .* the box starts at .0, 1, 0, 0, 0."},
    {"StorePastATensor", "tma_store(p.maps[1], {0, 8, 0, 0, 0}, shared);",
     "a TMA store of 128 bytes .* outside every tensor"},
    {"LoadPastSharedMemory", "tma_load(shared + 65536, p.maps[0], {}, barrier);",
     "TMA load .* at shared address 0x10400 is outside shared memory"},
    {"MisalignedDestination", "tma_load(shared + 128, p.maps[0], {}, barrier);",
     "0x480 is misaligned: it needs a multiple of 1024"},
    {"MisalignedCoordinate", "tma_load(shared, p.maps[0], {4, 0, 0, 0, 0}, barrier);",
     "misaligned: its inner coordinate 4"},
    {"NegativeStore", "tma_store(p.maps[0], {0, -1, 0, 0, 0}, shared);", "negative coordinate"},
    {"MapNeverEncoded", "tma_load(shared, p.maps[2], {}, barrier);", "never encoded"},
    {"ExitDuringALoad", "tma_load(shared, p.maps[0], {}, barrier);",
     "exits with a TMA load in flight"},
    {"ExitDuringAStore", "tma_store(p.maps[0], {}, shared); tma_store_commit();",
     "exits with a TMA store in flight, issued by warp 0"},
    {"ReadDuringALoad", "tma_load(shared, p.maps[0], {}, barrier); words[0] = shared_words[4];",
     "race: a load reads shared address 0x410 while a TMA load is still writing it"},
    {"WriteDuringAStore", "tma_store(p.maps[0], {}, shared); shared_words[0] = 1;",
     "race: a store writes shared address 0x400 while a TMA store is still reading it"},
    {"MulticastOutsideTheCluster", "tma_multicast(shared, p.maps[0], {}, barrier, 0b10);",
     "names rank 1 in a cluster of 1"},
};

const std::vector<Mistake> kBarrierMistakes = {
    {"NamedBarrierNeverFills", "named_barrier_sync(3, 96);",
     "deadlock:.*block 0, warp 0-1: 64 threads wait for named barrier 3, where 64 of 96", 64},
    {"NamedBarrierCountsDisagree", "named_barrier_sync(3, thread < 32 ? 64 : 96);",
     "named barrier 3 counts (64|96) threads here, but (64|96)", 64},
    {"BlockBarrierNeverFills", "if (thread < 32) sync_block(); else mbarrier_wait(barrier, 0);",
     "warp 0: 32 threads wait for the block's barrier, where 32 of 64 have arrived", 64},
    {"DivergedWarp", "if (thread < 16) ballot(true); else shuffle(1, 0);", "has diverged", 32},
    {"UninitialisedMbarrier", "mbarrier_arrive(barrier + 8);",
     "the mbarrier at 0x8408 of block 0 is not initialised"},
    {"OverwrittenMbarrier", "shared_words[8192] = 0; mbarrier_arrive(barrier);",
     "the mbarrier at 0x8400 of block 0 has been overwritten"},
    {"ArrivalWhileBytesArePending", "mbarrier_arrive_expecting(barrier, 16);",
     "too many arrivals on the mbarrier at 0x8400 .* waits only for 16 bytes", 2},
    {"ArrivalBeforeAnyWait", "mbarrier_arrive(barrier);",
     "too many arrivals on the mbarrier at 0x8400 .* no wait has seen phase 0 end", 2},
    {"SignalToABlockThatExited", "if (block_index() == 1) mbarrier_arrive_at(barrier, 0);",
     "block 1, warp 0, lane 0: a remote arrival signals block 0, which has exited", 1, 2},
    {"RegisterCountOffTheGrid", "shrink_registers<44>();", "setmaxnreg to 44", 128},
};

const std::vector<Mistake> kWgmmaMistakes = {
    {"MisalignedDescriptor", "multiply(operand + 128 / 16);", "misaligned: 0x480", 128},
    {"OperandPastSharedMemory", "multiply(operand + 65536 / 16);",
     "wgmma of 16 bytes at shared address 0x10400 is outside shared memory", 128},
    {"DescriptorsDiffer", "multiply(operand + thread / 64 * 2);", "differ between the threads",
     128},
    {"PartOfAWarpgroup", "if (thread < 96) multiply(operand);",
     "deadlock:.*warp 0-2: 96 threads wait for a wgmma that only 96 threads", 128},
};

class EmulatedReports : public Emulated, public testing::WithParamInterface<Mistake> {};

TEST_P(EmulatedReports, NameTheMistake) {
  const Mistake& mistake = GetParam();
  EXPECT_TRUE(matches(error_of([&] { run_body(mistake.body, mistake.threads, mistake.cluster); }),
                      mistake.report));
}

const testing::PrintToStringParamName kByName;
INSTANTIATE_TEST_SUITE_P(Memory, EmulatedReports, testing::ValuesIn(kMemoryMistakes), kByName);
INSTANTIATE_TEST_SUITE_P(Tma, EmulatedReports, testing::ValuesIn(kTmaMistakes), kByName);
INSTANTIATE_TEST_SUITE_P(Barriers, EmulatedReports, testing::ValuesIn(kBarrierMistakes), kByName);
INSTANTIATE_TEST_SUITE_P(Wgmma, EmulatedReports, testing::ValuesIn(kWgmmaMistakes), kByName);

/// The body is right, until `right` in it is replaced by `wrong`.
struct FenceMistake {
  const char* name;
  std::string body;
  const char* report;
  std::string right = "fence_async_shared();";
  const char* wrong = "";
};

void PrintTo(const FenceMistake& mistake, std::ostream* stream) { *stream << mistake.name; }

const std::string kLoadOnRelease = R"(
  if (thread == 0) {
    mbarrier_wait(barrier, 0);
    mbarrier_arrive_expecting(barrier, 1024);
    tma_load(shared, p.maps[0], {}, barrier);
    mbarrier_wait(barrier, 1);
  })";
const std::string kRefill = kLoadOnRelease + R"(
  if (thread / 32 == 1) {
    u32 fragment[4];
    load_matrices(fragment, shared + 16 * thread);
    finish_reading(); if (thread == 32) mbarrier_arrive(barrier);
  })";
constexpr const char* kRefillReport =
    "block 0, warp 0, lane 0: missing fence: a TMA load overwrites shared address 0x[67].0, which "
    "block 0, warp 1, lane [0-9]+ read with ldmatrix and has not followed with fence_async_shared";

// Two threads write to one chunk.
const std::string kPlainStores = "if (thread / 2 == 20) shared_words[thread - 40] = 1;";
const std::string kMatrixStore =
    "if (thread / 32 == 1) store_matrices(shared + 16 * thread, words);";
const std::string kFence = "fence_async_shared(); sync_block();";

std::string then_tma(const std::string& instruction) {
  return kFence + "if (thread == 0) {" + instruction +
         "(p.maps[0], {}, shared); tma_store_commit(); tma_store_wait_read<0>(); }";
}

const std::vector<FenceMistake> kFenceMistakes = {
    {"RefillAfterLdmatrix", kRefill, kRefillReport, "finish_reading();", "sync_warp();"},
    {"RefillAfterOneLanesFence", kRefill, kRefillReport, "finish_reading();",
     "if (thread == 32) fence_async_shared(); sync_warp();"},
    {"ReleaseBeforeTheFence", kRefill, kRefillReport,
     "finish_reading(); if (thread == 32) mbarrier_arrive(barrier);",
     "if (thread == 32) mbarrier_arrive(barrier); finish_reading();"},
    {"RefillAfterAStore",
     kPlainStores + kFence + "if (thread == 32) mbarrier_arrive(barrier);" + kLoadOnRelease,
     "a TMA load overwrites shared address 0x400, which block 0, warp 1, lane 8 wrote"},
    {"TmaStoreAfterStmatrix", kMatrixStore + then_tma("tma_store"),
     "warp 0, lane 0: missing fence: a TMA store reads shared address 0x6.0, which block 0, warp "
     "1"},
    {"TmaAdditionAfterAStore", kPlainStores + then_tma("tma_store_add"),
     "a TMA store reads shared address 0x400, which block 0, warp 1, lane 8 wrote"},
    {"OneOfTwoWritersFences", kPlainStores + then_tma("tma_store"),
     "0x400, which block 0, warp 1, lane 9 wrote", "fence_async_shared();",
     "if (thread != 41) fence_async_shared();"},
    {"WgmmaAfterStmatrix", kMatrixStore + kFence + "multiply(operand);",
     "missing fence: a wgmma reads shared address 0x6.0, which block 0, warp 1, lane [0-9]+ wrote"},
    {"WgmmaAfterASecondStore", kPlainStores + kFence + "multiply(operand);",
     "a wgmma reads shared address 0x400, which block 0, warp 1, lane 8 wrote", "sync_block();",
     "if (thread == 40) shared_words[0] = 2; sync_block();"},
};

class EmulatedFences : public Emulated, public testing::WithParamInterface<FenceMistake> {};

TEST_P(EmulatedFences, AreNeededAndEnough) {
  const FenceMistake& mistake = GetParam();
  std::string planted = mistake.body;
  planted.replace(planted.find(mistake.right), mistake.right.size(), mistake.wrong);
  for (int seed = 0; seed < 8; ++seed) {
    set_seed(seed);
    EXPECT_EQ(error_of([&] { run_body(mistake.body, 128); }), "no error");
    EXPECT_TRUE(matches(error_of([&] { run_body(planted, 128); }), mistake.report));
  }
}

INSTANTIATE_TEST_SUITE_P(Every, EmulatedFences, testing::ValuesIn(kFenceMistakes), kByName);

TEST_F(Emulated, SharedMemoryStartsAsNanAndCopiesLandLate) {
  const std::vector<u32> words = run_body(
      "copy_async<4>(shared, words + 2); copy_commit(); words[0] = shared_words[0];"
      "copy_wait<0>(); words[1] = shared_words[0];",
      1);
  EXPECT_EQ(words[0], 0xffffffff);
  EXPECT_EQ(words[1], 7U);
}

TEST_F(Emulated, TheSeedDecidesTheSchedule) {
  const auto order_of_warps = [](int seed) {
    set_seed(seed);
    return run_body("if (elect_one()) words[atomic_add((int*)words, 1)] = thread;", 1024);
  };
  EXPECT_EQ(order_of_warps(1), order_of_warps(1));
  EXPECT_NE(order_of_warps(1), order_of_warps(2));
}

TEST_F(Emulated, ADivisionByZeroIsReported) {
  EXPECT_TRUE(matches(error_of([] { run_body("words[0] /= thread;", 1); }), "division by zero"));
}

TEST_F(Emulated, ACompilerErrorReachesTheCaller) {
  EXPECT_TRUE(matches(error_of([] { run_body("no_such_function();", 1); }),
                      "no_such_function.* was not declared"));
}

}  // namespace
}  // namespace treadle::tile
