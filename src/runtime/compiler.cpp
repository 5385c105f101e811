#include "runtime/compiler.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "runtime/driver.h"
#include "runtime/embedded.h"
#include "runtime/nvrtc.h"
#include "runtime/sha256.h"
#include "runtime/target.h"
#include "support/text.h"

namespace treadle::runtime {
namespace {

struct Option {
  const char* text;
  /// The first NVRTC that knows it.
  int since = 0;
};

constexpr std::array kOptions = {
    Option{"-std=c++20"},
    Option{"-default-device"},
    Option{"--ptxas-options=-v"},
    // Leaves out declarations of texture functions and the device runtime, which no kernel uses.
    Option{"--minimal", 12040},
    // NVRTC's own cache would store every kernel a second time.
    Option{"--no-cache", 12090},
};

void add_included(std::string_view text, std::vector<const EmbeddedFile*>& found) {
  constexpr std::string_view kDirective = "#include \"";
  const auto files = embedded_files();
  for (auto at = text.find(kDirective); at != std::string_view::npos; at = text.find(kDirective)) {
    text.remove_prefix(at + kDirective.size());
    const std::string_view name = text.substr(0, text.find('"'));
    const auto file = std::find_if(files.begin(), files.end(),
                                   [name](const EmbeddedFile& x) { return x.name == name; });
    if (file == files.end() || std::count(found.begin(), found.end(), &*file) != 0) continue;
    found.push_back(&*file);
    add_included(file->includes, found);
  }
}

/// NVRTC is given these alone, so a key that covers them covers all that it sees.
std::vector<const EmbeddedFile*> headers_of(const KernelSource& source) {
  std::vector<const EmbeddedFile*> found;
  add_included(source.text, found);
  return found;
}

class Program {
 public:
  Program(const Nvrtc& api, const KernelSource& source) : api_(api) {
    std::vector<const char*> names;
    std::vector<const char*> texts;
    for (const EmbeddedFile* file : headers_of(source)) {
      names.push_back(file->name);
      texts.push_back(file->text);
    }
    require(api_.create(&handle_, source.text.c_str(), (source.entry + ".cu").c_str(),
                        static_cast<int>(names.size()), texts.data(), names.data()));
  }
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program() { api_.destroy(&handle_); }

  rtc::Result compile(const std::string& architecture) {
    const std::string target = "--gpu-architecture=" + architecture;
    std::vector<const char*> options = {target.c_str()};
    for (const Option& option : kOptions) {
      if (api_.version >= option.since) options.push_back(option.text);
    }
    return api_.compile(handle_, static_cast<int>(options.size()), options.data());
  }

  [[nodiscard]] std::string log() const {
    std::string text = read(api_.log_size, api_.log);
    std::erase(text, '\0');
    return text;
  }

  [[nodiscard]] std::string cubin() const { return read(api_.cubin_size, api_.cubin); }
  [[nodiscard]] std::string ptx() const { return read(api_.ptx_size, api_.ptx); }

 private:
  void require(rtc::Result result) const {
    if (result == rtc::kSuccess) return;
    throw Error(support::concat("NVRTC (", api_.path, ") failed: ", api_.error_string(result)));
  }

  [[nodiscard]] std::string read(decltype(Nvrtc::log_size) size_of_part,
                                 decltype(Nvrtc::log) copy_part) const {
    std::size_t size = 0;
    require(size_of_part(handle_, &size));
    std::string bytes(size, '\0');
    require(copy_part(handle_, bytes.data()));
    return bytes;
  }

  const Nvrtc& api_;
  rtc::Program handle_ = nullptr;
};

}  // namespace

Compilation compile(const KernelSource& source) {
  const Nvrtc& api = nvrtc();
  Program program(api, source);
  const Target target = target_for(api, source.architecture);
  if (const rtc::Result result = program.compile(target.architecture); result != rtc::kSuccess) {
    throw Error(support::concat("NVRTC ", cuda_version_text(api.version), " (", api.path,
                                ") could not compile ", source.entry, " for ", source.architecture,
                                ": ", api.error_string(result), '\n', program.log()));
  }
  std::string log = program.log();
  // ptxas adds a wait where a register is read while wgmma writes it, but has put it too early.
  // Products that it has serialised are safe.
  if (log.find("(C7517)") != std::string::npos && log.find("are serialized") == std::string::npos) {
    throw Error(support::concat("the compiled ", source.entry,
                                " reads a product that is still in flight, and could give wrong "
                                "results; please report this, and try other knobs meanwhile\n",
                                log));
  }
  return {.cubin = target.is_ptx ? program.ptx() : program.cubin(), .log = std::move(log)};
}

std::string compilation_key(const KernelSource& source, std::string_view nvrtc_identity) {
  std::string inputs;
  const auto add = [&inputs](std::string_view part) { inputs.append(part).push_back('\0'); };
  add(nvrtc_identity);
  for (const Option& option : kOptions) add(option.text + std::to_string(option.since));
  for (const EmbeddedFile* file : headers_of(source)) add(file->digest);
  add(source.architecture);
  add(source.entry);
  add(source.text);
  return sha256(inputs);
}

}  // namespace treadle::runtime
