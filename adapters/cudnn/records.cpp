// The kernel cache object and the device properties, and the JSON that each is stored as.
#include <charconv>
#include <string_view>
#include <utility>

#include "serialisation.h"

namespace treadle::cudnn {
namespace {

constexpr std::string_view kDeviceStart = R"({"treadle_device_properties": 1, "id": )";
constexpr std::string_view kCacheStart = R"({"treadle_kernel_cache": 1, "graphs": ")";
constexpr std::string_view kCacheEnd = R"("})";
constexpr std::string_view kHexDigits = "0123456789abcdef";

[[noreturn]] void refuse_text(const char* what) {
  support::refuse("the text is not ", what, " that this version of Treadle serialised");
}

std::string_view between(std::string_view text, std::string_view start, std::string_view end,
                         const char* what) {
  if (!text.starts_with(start) || !text.substr(start.size()).ends_with(end)) refuse_text(what);
  return text.substr(start.size(), text.size() - start.size() - end.size());
}

Bytes from_hex(std::string_view text) {
  if (text.size() % 2 != 0 || text.find_first_not_of(kHexDigits) != std::string_view::npos) {
    refuse_text("a kernel cache");
  }
  Bytes bytes;
  for (std::size_t i = 0; i < text.size(); i += 2) {
    bytes.push_back(kHexDigits.find(text[i]) * 16 + kHexDigits.find(text[i + 1]));
  }
  return bytes;
}

/// Compiles or loads the kernels, unless this machine has no engine for them.
void build_ahead(const Bytes& graph) {
  try {
    GenericGraph().deserialize(graph);
  } catch (const Unsupported&) {
    return;
  }
}

}  // namespace

std::string DeviceChoice::serialize() const {
  return std::string(kDeviceStart) + std::to_string(id) + '}';
}

DeviceChoice DeviceChoice::deserialize(const std::string& text) {
  const std::string_view digits = between(text, kDeviceStart, "}", "device properties");
  DeviceChoice choice;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), choice.id);
  if (error != std::errc() || end != digits.end()) refuse_text("device properties");
  return choice;
}

void KernelRecord::add(std::uint64_t family, Bytes graph) {
  const std::lock_guard lock(mutex_);
  if (graphs_.emplace(family, std::move(graph)).second) ++revision_;
}

std::int64_t KernelRecord::size() const {
  const std::lock_guard lock(mutex_);
  return std::ssize(graphs_);
}

std::int64_t KernelRecord::revision() const {
  const std::lock_guard lock(mutex_);
  return revision_;
}

std::string KernelRecord::serialize() const {
  const std::lock_guard lock(mutex_);
  std::string text(kCacheStart);
  for (const auto& [family, graph] : graphs_) {
    for (const std::uint8_t byte : graph)
      text.append({kHexDigits[byte / 16], kHexDigits[byte % 16]});
    text += ' ';
  }
  return text.append(kCacheEnd);
}

void KernelRecord::deserialize(const std::string& text) {
  std::map<std::uint64_t, Bytes> graphs;
  for (auto rest = between(text, kCacheStart, kCacheEnd, "a kernel cache"); !rest.empty();) {
    const std::size_t end = rest.find(' ');
    if (end == std::string_view::npos) refuse_text("a kernel cache");
    Bytes graph = from_hex(rest.substr(0, end));
    rest.remove_prefix(end + 1);
    const SavedGraph saved = decode(graph);
    build_ahead(graph);
    graphs.emplace(family_of(saved.description, saved.plan.value_or(PlanChoice())),
                   std::move(graph));
  }
  const std::lock_guard lock(mutex_);
  if (graphs != graphs_) ++revision_;
  graphs_ = std::move(graphs);
}

}  // namespace treadle::cudnn
