#include "compiler.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "counters.h"
#include "fault.h"
#include "runtime/embedded.h"
#include "scratch_directory.h"

namespace treadle::emulator {
namespace {

const std::vector<std::string> kCommand = {
    TREADLE_EMULATOR_COMPILER, "-std=c++20", "-Og", "-pipe", "-w", "-Wno-psabi", "-fPIC", "-shared",
    "-nostdinc", "-nostdlib", "-fno-exceptions", "-fno-rtti", "-fno-strict-aliasing",
    "-fno-math-errno", "-fno-stack-protector", "-fvisibility=hidden", "-fmax-errors=5",
    "-Wl,-z,defs",
    // These passes cost more than a test's few launches gain from them.
    "-fno-tree-fre", "-fdisable-rtl-combine", "-fdisable-rtl-cse1", "-fno-forward-propagate",
    "-fno-dce", "-fno-dse", "-fno-cprop-registers", "-fno-compare-elim",
    "-fno-combine-stack-adjustments", "-fno-reorder-blocks", "-fno-shrink-wrap",
    "-fno-split-wide-types", "-fno-guess-branch-probability", "-fno-ipa-pure-const",
    "-fno-ipa-reference", "-fira-region=one",
    // A wgmma uses its registers until the wait, which may be in another scope.
    "-fstack-reuse=none",
    // Reports and abandoned threads unwind through the kernel.
    "-fasynchronous-unwind-tables",
    // Every plain access calls into hooks.cpp.
    "-fsanitize=kernel-address,alignment,integer-divide-by-zero",
    "-fno-sanitize-recover=alignment,integer-divide-by-zero",
    "--param=asan-instrumentation-with-call-threshold=0", "--param=asan-stack=0",
    "--param=asan-globals=0"};

/// The option that links the sanitizers' calls to hooks.cpp.
std::string hooks_option() {
  std::string option =
      "-Wl,--wrap=__asan_handle_no_return,--wrap=__ubsan_handle_type_mismatch_v1_abort,"
      "--wrap=__ubsan_handle_divrem_overflow_abort";
  for (const char* size : {"1", "2", "4", "8", "16", "N"}) {
    option += text(",--wrap=__asan_load", size, "_noabort,--wrap=__asan_store", size, "_noabort");
  }
  return option;
}

bool is_in_name(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

/// The first name after `position` that is outside parentheses, opens some, and is no CUDA keyword.
std::string function_name_after(const std::string& source, std::size_t position) {
  std::string name;
  int depth = 0;
  for (std::size_t i = position; i < source.size(); ++i) {
    const char c = source[i];
    if (c == '(' && depth == 0 && !name.starts_with("__")) return name;
    if (c == '(') ++depth;
    if (c == ')') --depth;
    if (depth == 0 && is_in_name(c)) {
      if (i == position || !is_in_name(source[i - 1])) name.clear();
      name += c;
    }
  }
  fail("no function follows __global__");
}

/// The launch bounds between `position` and the function `name`, after a comma; or nothing.
std::string launch_bounds(const std::string& source, std::size_t position,
                          const std::string& name) {
  constexpr std::string_view kKeyword = "__launch_bounds__(";
  const std::size_t start = source.find(kKeyword, position);
  const std::size_t end = source.find(name + "(", position);
  if (start >= end) return "";
  const std::size_t first = start + kKeyword.size();
  return ", " + source.substr(first, source.rfind(')', end) - first);
}

std::string entry_points(const std::string& source) {
  constexpr std::string_view kKeyword = "__global__";
  std::string result;
  for (auto at = source.find(kKeyword); at != std::string::npos;
       at = source.find(kKeyword, at + 1)) {
    const std::string name = function_name_after(source, at);
    result +=
        text("\nextern \"C\" [[gnu::visibility(\"default\")]] const auto ", kEntryPrefix, name,
             " = treadle::emulator::kEntryPoint<", name, launch_bounds(source, at, name), ">;\n");
  }
  return result;
}

using Headers = std::map<std::string, std::string_view>;

/// Writes a file and those of `unwritten` that it includes, which are few of the library's.
/// Returns the text of them all.
std::string write_with_includes(ScratchDirectory& directory, const std::filesystem::path& name,
                                std::string_view contents, Headers& unwritten) {
  directory.write(name, contents);
  std::string written(contents);
  constexpr std::string_view kDirective = "#include ";
  for (auto at = contents.find(kDirective); at != std::string_view::npos;
       at = contents.find(kDirective, at + 1)) {
    const std::size_t start = std::min(at + kDirective.size() + 1, contents.size());
    const std::filesystem::path included =
        contents.substr(start, contents.find_first_of("\">\n", start) - start);
    for (const std::filesystem::path& path : {name.parent_path() / included, included}) {
      if (const auto header = unwritten.extract(path.lexically_normal())) {
        written += write_with_includes(directory, header.key(), header.mapped(), unwritten);
      }
    }
  }
  return written;
}

std::string this_library() {
  Dl_info info = {};
  if (dladdr(&kCommand, &info) == 0) fail("cannot find the emulator's own library");
  return info.dli_fname;
}

bool succeeds(std::vector<std::string> command, const std::filesystem::path& log) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& argument : command) arguments.push_back(argument.data());
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  pid_t process = 0;
  const int error =
      posix_spawn(&process, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) fail("cannot run ", command[0]);

  int status = 0;
  while (waitpid(process, &status, 0) < 0) {
    if (errno != EINTR) fail("lost track of ", command[0]);
  }
  return status == 0;
}

/// The length of the includes with which a source opens. The kernels of a family share them.
std::size_t leading_includes(const std::string& source) {
  std::size_t end = 0;
  while (source.compare(end, 9, "#include ") == 0 && source.find('\n', end) != std::string::npos) {
    end = source.find('\n', end) + 1;
  }
  return end;
}

/// Puts a precompiled form beside a header, from the second time that its `full_text` is met.
void precompile(ScratchDirectory& directory, const std::string& name,
                const std::string& full_text) {
  static std::mutex mutex;
  static auto* const images = new std::map<std::string, std::optional<std::string>>;
  const std::lock_guard lock(mutex);
  const auto [entry, is_new] = images->try_emplace(full_text);
  if (is_new) return;
  if (entry->second) {
    directory.write(name + ".gch", *entry->second);
    return;
  }
  const auto output = directory.path() / (name + ".gch");
  std::vector<std::string> command = kCommand;
  command.insert(command.end(), {"-I", directory.path(), "-c", "-x", "c++-header",
                                 directory.path() / name, "-o", output});
  // The kernel's own compilation reports any error.
  if (succeeds(command, "/dev/null")) entry->second = read_file(output);
}

}  // namespace

std::string compile(const Program& program) {
  ++counters.compilations;
  Headers headers;
  for (const auto& [name, contents] : program.headers) {
    if (!name.starts_with("tile/ptx/")) headers[name] = contents;
  }
  for (const runtime::EmbeddedFile& stand_in : runtime::embedded_files()) {
    headers[stand_in.name] = stand_in.text;
  }
  ScratchDirectory directory;
  const std::size_t cut = leading_includes(program.source);
  const std::string opening = "#include \"prelude.h\"\n" + program.source.substr(0, cut);
  precompile(directory, "opening.h", write_with_includes(directory, "opening.h", opening, headers));
  write_with_includes(directory, "kernel.cpp",
                      program.source.substr(cut) + entry_points(program.source), headers);
  const auto source = directory.path() / "kernel.cpp";
  const auto output = directory.path() / "kernel.so";
  const auto log = directory.path() / "log";

  std::vector<std::string> command = kCommand;
  command.insert(command.end(), {"-I", directory.path(), "-include", "opening.h", source, "-o",
                                 output, hooks_option(), this_library(), "-lm", "-lc", "-lgcc"});
  if (!succeeds(command, log)) fail(read_file(log));
  return read_file(output);
}

}  // namespace treadle::emulator
