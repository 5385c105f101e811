// Finding the driver and NVRTC, compiling, loading and launching.
#include "probe_fixture.h"
#include "runtime/compiler.h"
#include "runtime/embedded.h"
#include "runtime/sha256.h"

namespace treadle::tests {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ContainsRegex;

using Compiler = ProbeTest;
using Driver = ProbeTest;
using NvrtcSearch = ProbeTest;

TEST(Sha256, MatchesTheStandardsExamples) {
  using runtime::sha256;
  EXPECT_EQ(sha256(""), "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  EXPECT_EQ(sha256("abc"), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  EXPECT_EQ(sha256("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq"),
            "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
  EXPECT_EQ(sha256(std::string(1000000, 'a')),
            "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
}

TEST(EmbeddedFiles, HaveTheDigestsOfTheirTexts) {
  ASSERT_FALSE(runtime::embedded_files().empty());
  for (const auto& file : runtime::embedded_files()) {
    EXPECT_EQ(file.digest, runtime::sha256(file.text)) << file.name;
  }
}

TEST_F(Compiler, SeesNoHeaderThatTheKeyLeavesOut) {
  if (real_nvrtc().empty()) GTEST_SKIP() << "no NVRTC";
  const runtime::KernelSource source = {"hidden", R"(
      #define HEADER "tile/scalars.h"
      #include HEADER)",
                                        "sm_90a"};
  EXPECT_THAT([&] { runtime::compile(source); },
              testing::ThrowsMessage<Error>(HasSubstr("tile/scalars.h")));
}

TEST_F(Compiler, IncludesEmbeddedHeadersAndReportsRegisters) {
  if (real_nvrtc().empty()) GTEST_SKIP() << "no NVRTC";
  const auto [cubin, log] = runtime::compile({"store", R"(
      #include "tile/scalars.h"
      int unannotated(auto value) { return treadle::tile::ceil_div(value, 2); }
      extern "C" __global__ void store(int* to) { *to = unannotated(*to); })",
                                              "sm_90a"});
  EXPECT_EQ(cubin.substr(1, 3), "ELF");
  EXPECT_THAT(log, ContainsRegex("Used [0-9]+ registers"));
}

TEST_F(Compiler, ServesAGpuThatIsNewerThanItself) {
  if (real_nvrtc().empty()) GTEST_SKIP() << "no NVRTC";
  const auto image_for = [](const char* architecture) {
    return runtime::compile({"idle", "extern \"C\" __global__ void idle(int) {}", architecture})
        .cubin;
  };
  EXPECT_EQ(image_for("sm_99"), image_for("sm_90"));
  EXPECT_THAT(image_for("sm_400"), ContainsRegex("\\.target sm_[0-9]+0\n.*\\.entry idle"));
}

TEST_F(Compiler, FailsWithItsLogAndCachesNothing) {
  if (real_nvrtc().empty()) GTEST_SKIP() << "no NVRTC";
  environment["TREADLE_NVRTC"] = real_nvrtc();
  EXPECT_THAT(probe("fetch=nonsense"), AllOf(HasSubstr("could not compile store for sm_90a"),
                                             HasSubstr("\"nonsense\" is undefined")));
  EXPECT_EQ(probe("list"), "");
}

TEST_F(NvrtcSearch, PrefersTheOverrideThenAddedFoldersThenToolkitsThenTheLoader) {
  environment.erase("TREADLE_NVRTC");
  const auto expect_found = [this](const std::string& name, const std::string& first = "") {
    const std::string path = fake_nvrtc(name);
    EXPECT_EQ(probe(first + " nvrtc"), path + '\n');
  };
  environment["LD_LIBRARY_PATH"] = folder / "loader";
  expect_found("loader/libnvrtc.so.12");
  expect_found("loader/libnvrtc.so.13");
  for (const std::string variable : {"CUDA_ROOT", "CUDA_PATH", "CUDA_HOME"}) {
    environment[variable] = folder / variable;
    expect_found(variable + "/lib64/libnvrtc.so.13");
  }
  const std::string add = "nvrtc_directory=" + folder / "wheel";
  expect_found("wheel/libnvrtc.so.12", add);
  environment["TREADLE_NVRTC"] = folder / "chosen.so";
  expect_found("chosen.so", add);
}

TEST_F(NvrtcSearch, PrefersAMajorVersionThatTheDriverSupports) {
  environment.erase("TREADLE_NVRTC");
  environment["FAKE_DRIVER_VERSION"] = "12080";
  environment["CUDA_HOME"] = folder / "first";
  environment["CUDA_PATH"] = folder / "second";
  const std::string too_new = fake_nvrtc("first/lib/libnvrtc.so.13");
  fake_nvrtc("first/lib/libnvrtc.so.11.2");
  const std::string suitable = fake_nvrtc("second/lib/libnvrtc.so.12");
  EXPECT_EQ(probe("nvrtc"), suitable + '\n');

  environment["TREADLE_NVRTC"] = too_new;
  EXPECT_THAT(probe("diagnose"),
              ContainsRegex("nvrtc bad: NVRTC 13.4.* driver of CUDA 12.8.*cu12"));
}

TEST_F(NvrtcSearch, PassesOverABrokenLibraryAndStillHitsTheCache) {
  environment.erase("TREADLE_NVRTC");
  environment["CUDA_HOME"] = folder / "toolkit";
  fake_nvrtc("toolkit/lib/libnvrtc.so.12");
  std::ofstream(folder / "toolkit/lib/libnvrtc.so.13") << "not a library";
  EXPECT_THAT(probe("fetch=1 counts"), HasSubstr("compiled=1 loaded=0"));
  EXPECT_THAT(probe("fetch=1 counts"), HasSubstr("compiled=0 loaded=1"));
}

TEST_F(NvrtcSearch, NamesTheCauseWhenNoneIsUsable) {
  environment["TREADLE_NVRTC"] = folder / "absent.so";
  EXPECT_THAT(probe("fetch=1"), AllOf(HasSubstr("no usable NVRTC"), HasSubstr("absent.so"),
                                      HasSubstr("TREADLE_NVRTC is set")));
  environment["TREADLE_NVRTC"] = fake_nvrtc("libnvrtc.so.11.2");
  EXPECT_THAT(probe("diagnose"), AllOf(HasSubstr("nvrtc bad"), HasSubstr("needs version 12.0"),
                                       HasSubstr("is version 11.4"), HasSubstr("pip install")));
}

TEST_F(NvrtcSearch, CompilesWithALibraryThatOnlyAWheelHolds) {
  const fs::path real = real_nvrtc();
  if (real.empty()) GTEST_SKIP() << "no NVRTC";
  environment.erase("TREADLE_NVRTC");
  fs::create_directory_symlink(real.parent_path(), folder / "wheel");
  EXPECT_THAT(probe("nvrtc_directory=" + folder / "wheel" + " nvrtc fetch=1 counts"),
              AllOf(HasSubstr(folder / "wheel/libnvrtc.so"), HasSubstr("compiled=1")));
}

TEST_F(Driver, IsNotStartedByWorkOnTheCpuOrByCompiling) {
  environment["FAKE_TRACE"] = "1";
  EXPECT_THAT(probe("attention=cpu list mapped=fake_cuda"),
              AllOf(HasSubstr("engine=cpu"), HasSubstr("fake_cuda closed")));
  EXPECT_THAT(probe("fetch=1 counts"), AllOf(HasSubstr("compiled=1"), Not(HasSubstr("cuInit"))));
  EXPECT_THAT(probe("devices"), AllOf(HasSubstr("cuInit"), HasSubstr("1 devices")));
}

TEST_F(Driver, AbsenceIsExplained) {
  environment["TREADLE_CUDA_DRIVER"] = folder / "absent.so";
  EXPECT_EQ(probe("devices"), "0 devices\n");
  EXPECT_THAT(probe("attention=cuda"), ContainsRegex("no usable CUDA driver.*absent.so"));
  EXPECT_THAT(probe("diagnose"), AllOf(ContainsRegex("driver bad: .*Install NVIDIA driver"),
                                       HasSubstr("gpu bad"), HasSubstr("nvrtc ok")));
}

TEST_F(Driver, AgeOrFailureIsExplained) {
  EXPECT_THAT(probe("diagnose"), AllOf(HasSubstr("driver ok: CUDA 13.0"), Not(HasSubstr(" bad:"))));
  environment["FAKE_INIT_RESULT"] = "100";
  EXPECT_THAT(probe("diagnose"), ContainsRegex("did not start: CUDA error 100.*VISIBLE_DEVICES"));
  environment["FAKE_DRIVER_VERSION"] = "11080";
  EXPECT_THAT(probe("diagnose"), HasSubstr("supports CUDA 11.8, and Treadle needs 12.0"));
}

TEST_F(Driver, AGpuOlderThanAmpereIsRefusedByName) {
  environment["FAKE_CAPABILITY"] = "75";
  EXPECT_THAT(probe("diagnose"), ContainsRegex("gpu bad: .*compute capability 7.5.*Use a GPU"));
  EXPECT_THAT(probe("attention=cuda"), HasSubstr("capability 7.5; Treadle needs 8.0"));
}

// The fake driver refuses to load unless the capture mode is relaxed.
TEST_F(Driver, LoadsDuringACaptureAndPassesOnlyTheAttributesNeeded) {
  environment["FAKE_TRACE"] = "1";
  EXPECT_EQ(probe("launch"),
            "cuInit\n"
            "launch blocks=3 shared=64 capture_mode=0\n"
            "launch blocks=4 shared=64 capture_mode=0 attribute4=2 attribute6=1\n");
}

TEST_F(Driver, AFailedLaunchIsNeverSilent) {
  environment["FAKE_LAUNCH_RESULT"] = "701";
  EXPECT_EQ(probe("launch"), "error: launching a kernel failed: CUDA error 701\n");
}

TEST_F(Driver, SmallTensorMapsAreRepairedUpToCuda13_1) {
  environment["FAKE_DRIVER_VERSION"] = "13010";
  EXPECT_EQ(probe("tensor_map=131071 tensor_map=131072"), "bit=0\nbit=1\n");
  environment["FAKE_DRIVER_VERSION"] = "13020";
  EXPECT_EQ(probe("tensor_map=131071"), "bit=1\n");
}

TEST_F(Driver, ExecutingOnAGpuLeavesTheHeapAlone) {
  EXPECT_EQ(probe("attention=cuda"), "engine=sm90 allocations=0\n");
}

}  // namespace
}  // namespace treadle::tests
