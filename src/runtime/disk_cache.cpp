// No file is ever locked or changed in place. A writer renames a finished file over the entry, so
// a reader sees the old file or the new one, and a writer that dies holds nobody up.
#include "runtime/disk_cache.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <charconv>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <random>
#include <vector>

#include "runtime/library.h"
#include "runtime/sha256.h"
#include "support/text.h"

namespace treadle::runtime {
namespace {

namespace fs = std::filesystem;
using support::concat;

constexpr std::string_view kFormatLine = "treadle kernel 1\n";
constexpr std::string_view kEntrySuffix = ".kernel";
constexpr std::string_view kPartialSuffix = ".partial";
constexpr std::uint64_t kDefaultMaxBytes = std::uint64_t{1} << 30;
// Far above any real kernel; keeps a damaged file from being read into memory.
constexpr std::uint64_t kLargestEntryBytes = std::uint64_t{256} << 20;
constexpr auto kAbandonedAfter = std::chrono::hours(1);

std::uint64_t max_bytes() {
  const auto text = environment("TREADLE_CACHE_MAX_BYTES");
  if (!text) return kDefaultMaxBytes;
  std::uint64_t bytes = 0;
  const char* end = text->data() + text->size();
  if (const auto parsed = std::from_chars(text->data(), end, bytes);
      parsed.ec != std::errc() || parsed.ptr != end) {
    throw Error(concat("TREADLE_CACHE_MAX_BYTES is \"", *text, "\", not a whole number of bytes"));
  }
  return bytes;
}

fs::path entry_path(const fs::path& directory, const std::string& key) {
  return directory / (key + std::string(kEntrySuffix));
}

struct CacheFile {
  fs::path path;
  std::uint64_t bytes = 0;
  fs::file_time_type last_used;
  bool partial = false;
};

/// Only files named as Treadle names them, since the folder may be shared. Oldest first.
std::vector<CacheFile> own_files(const fs::path& directory) {
  std::vector<CacheFile> files;
  std::error_code error;
  for (fs::directory_iterator it(directory, error), end; !error && it != end; it.increment(error)) {
    const std::string name = it->path().filename();
    if (name.find_first_not_of("0123456789abcdef") != kDigestLength) continue;
    const std::string_view suffix = std::string_view(name).substr(kDigestLength);
    if (suffix != kEntrySuffix && suffix != kPartialSuffix) continue;
    // Another process may remove the file at any moment.
    std::error_code no_size;
    std::error_code no_time;
    CacheFile file = {it->path(), it->file_size(no_size), it->last_write_time(no_time),
                      suffix == kPartialSuffix};
    if (!no_size && !no_time) files.push_back(std::move(file));
  }
  std::ranges::sort(files, {}, &CacheFile::last_used);
  return files;
}

void evict(const fs::path& directory, std::uint64_t limit) {
  const std::vector<CacheFile> files = own_files(directory);
  std::uint64_t total = 0;
  for (const CacheFile& file : files) total += file.partial ? 0 : file.bytes;

  const auto abandoned_before = fs::file_time_type::clock::now() - kAbandonedAfter;
  for (const CacheFile& file : files) {
    if (file.partial ? file.last_used >= abandoned_before : total <= limit) continue;
    std::error_code ignored;
    fs::remove(file.path, ignored);
    if (!file.partial) total -= file.bytes;
  }
}

[[noreturn]] void throw_unwritable(const fs::path& directory, std::error_code error) {
  throw Error(concat("cannot write to ", directory.string(), ": ", error.message()));
}

/// Writes a file under a name that no other writer has, on this machine or another.
fs::path write_partial(const fs::path& directory, const std::string& contents) {
  if (directory.empty()) throw Error("none of TREADLE_CACHE_DIR, XDG_CACHE_HOME and HOME is set");
  std::error_code error;
  fs::create_directories(directory, error);
  if (error) throw_unwritable(directory, error);

  std::random_device random;
  const std::string unique = sha256(concat(getpid(), ' ', random(), ' ', random()));
  fs::path path = directory / (unique + std::string(kPartialSuffix));
  std::ofstream file(path, std::ios::binary);
  if (file << contents) file.close();
  if (!file) {
    const std::error_code cause(errno, std::generic_category());
    fs::remove(path, error);
    throw_unwritable(directory, cause);
  }
  return path;
}

void publish(const fs::path& path, const std::string& contents) {
  const fs::path partial = write_partial(path.parent_path(), contents);
  std::error_code error;
  fs::rename(partial, path, error);
  // If the file is gone, the cache was cleared meanwhile, which is no fault.
  if (!error || error == std::errc::no_such_file_or_directory) return;
  std::error_code ignored;
  fs::remove(partial, ignored);
  throw_unwritable(path.parent_path(), error);
}

std::optional<std::string> read_file(const fs::path& path) {
  std::error_code error;
  const std::uint64_t size = fs::file_size(path, error);
  if (error || size > kLargestEntryBytes) return std::nullopt;
  std::string contents(size, '\0');
  std::ifstream file(path, std::ios::binary);
  if (!file.read(contents.data(), static_cast<std::streamsize>(size))) return std::nullopt;
  return contents;
}

/// Removes one line, with its end, from `text` and returns it without.
std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(text.size(), line.size() + 1));
  return line;
}

struct Entry {
  std::string name;
  std::string architecture;
  std::string cubin;
};

std::string encode(const std::string& key, const KernelSource& source, const std::string& cubin) {
  const std::string body = key + '\n' + source.entry + '\n' + source.architecture + '\n' + cubin;
  return std::string(kFormatLine) + sha256(body) + '\n' + body;
}

std::optional<Entry> read_entry(const fs::path& path) {
  const auto contents = read_file(path);
  if (!contents || !contents->starts_with(kFormatLine)) return std::nullopt;
  std::string_view rest = std::string_view(*contents).substr(kFormatLine.size());
  const std::string_view checksum = take_line(rest);
  if (checksum != sha256(rest) || take_line(rest) != path.stem().string()) return std::nullopt;
  Entry entry;
  entry.name = take_line(rest);
  entry.architecture = take_line(rest);
  entry.cubin = rest;
  return entry;
}

}  // namespace

std::optional<std::string> read_cached(const std::string& key) {
  const fs::path directory = cache_directory();
  if (directory.empty()) return std::nullopt;
  const fs::path path = entry_path(directory, key);
  auto entry = read_entry(path);
  if (!entry) return std::nullopt;
  std::error_code read_only;
  fs::last_write_time(path, fs::file_time_type::clock::now(), read_only);
  return std::move(entry->cubin);
}

void write_cached(const std::string& key, const KernelSource& source, const std::string& cubin) {
  try {
    const fs::path directory = cache_directory();
    const std::uint64_t limit = max_bytes();
    const std::string contents = encode(key, source, cubin);
    if (contents.size() > limit) return;
    publish(entry_path(directory, key), contents);
    evict(directory, limit);
  } catch (const Error& error) {
    static std::atomic_flag warned;
    if (warned.test_and_set()) return;
    std::fprintf(stderr,
                 "treadle: warning: new kernels are kept in memory only (%s). "
                 "`treadle doctor` gives the remedy.\n",
                 error.what());
  }
}

Finding diagnose_cache() {
  const fs::path directory = cache_directory();
  const char* remedy = "Unset TREADLE_CACHE_MAX_BYTES, or give it a number such as 1073741824.";
  try {
    const std::uint64_t limit = max_bytes();
    remedy =
        "Set TREADLE_CACHE_DIR to a writable folder with free space. Until then, each process "
        "compiles again the kernels that are not there already.";
    std::error_code ignored;
    fs::remove(write_partial(directory, std::string(kFormatLine)), ignored);

    const auto files = own_files(directory);
    std::uint64_t bytes = 0;
    for (const CacheFile& file : files) bytes += file.bytes;
    return {"cache", true,
            concat(directory.string(), ": ", std::ranges::count(files, false, &CacheFile::partial),
                   " kernel(s), ", bytes, " of at most ", limit, " bytes"),
            ""};
  } catch (const Error& error) {
    return {"cache", false, error.what(), remedy};
  }
}

}  // namespace treadle::runtime

namespace treadle {

std::string cache_directory() {
  using runtime::environment;
  if (const auto chosen = environment("TREADLE_CACHE_DIR")) return *chosen;
  if (const auto caches = environment("XDG_CACHE_HOME")) return *caches + "/treadle";
  if (const auto home = environment("HOME")) return *home + "/.cache/treadle";
  return "";
}

std::vector<CachedKernel> list_cache() {
  std::vector<CachedKernel> kernels;
  for (const auto& file : runtime::own_files(cache_directory())) {
    if (file.partial) continue;
    if (const auto entry = runtime::read_entry(file.path)) {
      kernels.push_back({entry->name, entry->architecture, file.path, file.bytes});
    }
  }
  return kernels;
}

int clear_cache() {
  int removed = 0;
  for (const auto& file : runtime::own_files(cache_directory())) {
    std::error_code error;
    if (std::filesystem::remove(file.path, error) && !file.partial) ++removed;
    if (error) throw Error("cannot remove " + file.path.string() + ": " + error.message());
  }
  return removed;
}

}  // namespace treadle
