// The kernel cache, as several processes see it.
#include <chrono>
#include <iterator>

#include "probe_fixture.h"

namespace treadle::tests {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::EndsWith;
using testing::SizeIs;

constexpr const char* kCompiled = "compiled=1 loaded=0\n";
constexpr const char* kLoaded = "compiled=0 loaded=1\n";
constexpr const char* kWarning = "treadle: warning";

int occurrences(const std::string& text, const std::string& part) {
  int count = 0;
  for (auto at = text.find(part); at != std::string::npos; at = text.find(part, at + 1)) ++count;
  return count;
}

std::string contents_of(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

class Cache : public ProbeTest {
 protected:
  [[nodiscard]] std::vector<fs::path> files(const std::string& extension) const {
    std::vector<fs::path> found;
    for (const auto& file : fs::directory_iterator(cache)) {
      if (file.path().extension() == extension) found.push_back(file.path());
    }
    return found;
  }

  /// Where the kernel that stores `value` came from.
  [[nodiscard]] std::string origin(int value, const std::string& first = "") const {
    const std::string output = probe(first + " fetch=" + std::to_string(value) + " counts");
    return output.substr(output.find('\n') + 1);
  }

  void let_hours_pass(int hours) const {
    for (const auto& file : fs::directory_iterator(cache)) {
      fs::last_write_time(file, file.last_write_time() - std::chrono::hours(hours));
    }
  }
};

class RealCache : public Cache {
 protected:
  void SetUp() override {
    if (real_nvrtc().empty()) GTEST_SKIP() << "no NVRTC";
    environment["TREADLE_NVRTC"] = real_nvrtc();
  }
};

TEST_F(RealCache, ServesALaterProcessWithoutOpeningNvrtc) {
  const std::string cubin = probe("fetch=1");
  EXPECT_EQ(probe("fetch=1 counts mapped=libnvrtc"), cubin + kLoaded + "libnvrtc closed\n");
  EXPECT_THAT(probe("fetch=2 mapped=libnvrtc"), EndsWith("libnvrtc open\n"));
}

TEST_F(RealCache, ProcessesRacingOnAnEmptyFolderAllGetTheKernel) {
  std::vector<FILE*> processes(16);
  for (FILE*& process : processes) process = start("fetch=1");
  std::vector<std::string> outputs(processes.size());
  for (std::size_t i = 0; i < processes.size(); ++i) outputs[i] = finish(processes[i]);
  EXPECT_THAT(outputs, testing::Each(outputs.front()));
  EXPECT_EQ(probe("fetch=1 counts"), outputs.front() + kLoaded);
  EXPECT_THAT(files(".kernel"), SizeIs(1));
  EXPECT_THAT(files(".partial"), SizeIs(0));
}

TEST_F(RealCache, ThreadsThatWantOneKernelCompileItOnce) {
  const std::string output = probe("fetch=1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1 counts");
  EXPECT_THAT(output, EndsWith(kCompiled));
  EXPECT_EQ(occurrences(output, probe("fetch=1")), 16);
}

TEST_F(RealCache, RebuildsADamagedEntry) {
  const std::string cubin = probe("fetch=1");
  const fs::path path = files(".kernel").at(0);
  const std::string good = contents_of(path);
  const auto flipped = [&good](std::size_t at) {
    std::string bytes = good;
    bytes[at] ^= 1;
    return bytes;
  };
  for (const std::string& damaged :
       {std::string(), good.substr(0, 20), good.substr(0, good.size() / 2), good + 'x',
        flipped(good.find('\n') - 1), flipped(30), flipped(good.size() / 2)}) {
    std::ofstream(path, std::ios::binary) << damaged;
    EXPECT_EQ(probe("list fetch=1 counts"), cubin + kCompiled);
    EXPECT_EQ(contents_of(path), good);
  }
}

TEST_F(Cache, DistinctKernelsCompileAtTheSameTime) {
  environment["FAKE_COMPILATIONS_MEET"] = "3";
  EXPECT_THAT(probe("fetch=1,2,3 counts"), EndsWith("compiled=3 loaded=0\n"));
}

TEST_F(Cache, IsKeyedBySourceTargetAndCompiler) {
  environment["TREADLE_NVRTC"] = fake_nvrtc("a/libnvrtc.so.13");
  EXPECT_EQ(origin(1), kCompiled);
  EXPECT_EQ(origin(2), kCompiled);
  EXPECT_EQ(origin(1, "architecture=sm_80"), kCompiled);

  fs::copy(folder / "a", folder / "moved");
  environment["TREADLE_NVRTC"] = folder / "moved/libnvrtc.so.13";
  EXPECT_EQ(origin(1), kLoaded);
  // Another build with the same name, size and version.
  environment["TREADLE_NVRTC"] = fake_nvrtc("b/libnvrtc.so.13");
  EXPECT_EQ(origin(1), kCompiled);
}

TEST_F(Cache, IgnoresAnEntryUnderAnotherKernelsName) {
  ASSERT_THAT(probe("fetch=1,2 counts"), EndsWith("compiled=2 loaded=0\n"));
  const auto entries = files(".kernel");
  fs::copy_file(entries.at(0), entries.at(1), fs::copy_options::overwrite_existing);
  EXPECT_THAT(probe("fetch=1,2 counts"), EndsWith("compiled=1 loaded=1\n"));
}

TEST_F(Cache, SurvivesAWriterThatIsKilledHalfway) {
  // The kernel ends a process that writes past its limit on file size.
  EXPECT_EQ(probe("fetch=1", "ulimit -c 0; ulimit -f 1;"), "");
  EXPECT_THAT(files(".partial"), SizeIs(1));
  EXPECT_EQ(origin(1), kCompiled);
  EXPECT_THAT(files(".partial"), SizeIs(1)) << "its writer might still be at work";
  let_hours_pass(2);
  EXPECT_EQ(origin(2), kCompiled);
  EXPECT_THAT(files(".partial"), SizeIs(0));
}

TEST_F(Cache, EvictsTheLeastRecentlyUsed) {
  EXPECT_EQ(origin(1), kCompiled);
  environment["TREADLE_CACHE_MAX_BYTES"] = std::to_string(2 * fs::file_size(files(".kernel")[0]));
  let_hours_pass(1);
  EXPECT_EQ(origin(2), kCompiled);
  let_hours_pass(1);
  EXPECT_EQ(origin(1), kLoaded);
  EXPECT_EQ(origin(3), kCompiled);
  EXPECT_THAT(files(".kernel"), SizeIs(2));
  EXPECT_EQ(origin(1), kLoaded);
  EXPECT_EQ(origin(3), kLoaded);
}

TEST_F(Cache, StoresNothingUnderALimitOfZero) {
  environment["TREADLE_CACHE_MAX_BYTES"] = "0";
  EXPECT_EQ(origin(1), kCompiled);
  EXPECT_FALSE(fs::exists(cache));
}

TEST_F(Cache, RunsFromMemoryWithOneWarningIfItCannotWrite) {
  const auto expect_one_warning = [this](const char* cause, const char* limits = "") {
    const std::string output = probe("fetch=1 fetch=2 fetch=1 counts diagnose", limits);
    EXPECT_THAT(output, AllOf(HasSubstr("compiled=2 loaded=0"), HasSubstr("cache bad")));
    EXPECT_EQ(occurrences(output, kWarning), 1) << output;
    EXPECT_EQ(occurrences(output, cause), 2) << output;
  };
  // As a full disk does, this fails the write and not the creation of the file.
  expect_one_warning("File too large", "trap '' XFSZ; ulimit -f 0;");
  EXPECT_TRUE(fs::is_empty(cache));

  std::ofstream(folder / "file") << "not a folder";
  environment["TREADLE_CACHE_DIR"] = folder / "file/cache";
  expect_one_warning("Not a directory");
  environment.erase("TREADLE_CACHE_DIR");
  expect_one_warning("HOME is set");
  environment["TREADLE_CACHE_MAX_BYTES"] = "1G";
  expect_one_warning("TREADLE_CACHE_MAX_BYTES is \"1G\"");
}

TEST_F(Cache, UsesAFilledFolderThatIsReadOnly) {
  const std::string cubin = probe("fetch=1");
  fs::permissions(files(".kernel").at(0), fs::perms{0444});
  fs::permissions(cache, fs::perms{0555});
  EXPECT_EQ(probe("drop_privileges fetch=1 counts"), cubin + kLoaded);
  EXPECT_THAT(probe("drop_privileges fetch=2 counts"),
              AllOf(HasSubstr("Permission denied"), EndsWith(kCompiled)));
  fs::permissions(cache, fs::perms::owner_all);
}

TEST_F(Cache, DefaultsToTheUsersCacheFolder) {
  environment.erase("TREADLE_CACHE_DIR");
  environment["HOME"] = folder / "home";
  EXPECT_EQ(origin(1), kCompiled);
  EXPECT_FALSE(fs::is_empty(folder / "home/.cache/treadle"));
  environment["XDG_CACHE_HOME"] = folder / "xdg";
  EXPECT_EQ(origin(1), kCompiled);
  EXPECT_FALSE(fs::is_empty(folder / "xdg/treadle"));
}

TEST_F(Cache, ListsAndClearsItsOwnFilesOnly) {
  EXPECT_EQ(probe("list clear"), "cleared=0\n");
  EXPECT_EQ(origin(1), kCompiled);
  std::ofstream(cache + "/notes.kernel") << "the user's";
  EXPECT_EQ(probe("list clear list"), "listed store sm_90a\ncleared=1\n");
  EXPECT_EQ(contents_of(cache + "/notes.kernel"), "the user's");
}

}  // namespace
}  // namespace treadle::tests
