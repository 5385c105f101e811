// The driver's stream captures. A graph is the work that its stream was given, in order.
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "driver.h"

namespace treadle::emulator {
namespace {

using CapturedWork = std::vector<std::function<void()>>;

std::mutex captures_mutex;
std::map<const void*, CapturedWork> captures;

}  // namespace

bool is_captured(const void* stream) {
  const std::lock_guard lock(captures_mutex);
  return captures.contains(stream);
}

void enqueue(const void* stream, std::function<void()> work) {
  std::unique_lock lock(captures_mutex);
  if (const auto found = captures.find(stream); found != captures.end()) {
    found->second.push_back(std::move(work));
    return;
  }
  lock.unlock();
  work();
}

extern "C" {

Result cuStreamBeginCapture_v2(void* stream, int /*mode*/) {
  return guarded(Result::kInvalidValue, [&] {
    check_stream(stream);
    const std::lock_guard lock(captures_mutex);
    if (stream == nullptr || !captures.try_emplace(stream).second) {
      fail(stream, " is the default stream, or is already being captured");
    }
  });
}

Result cuStreamIsCapturing(void* stream, int* status) {
  *status = is_captured(stream) ? 1 : 0;
  return guarded(Result::kInvalidHandle, [&] { check_stream(stream); });
}

Result cuStreamEndCapture(void* stream, CapturedWork** graph) {
  return guarded(Result::kInvalidValue, [&] {
    const std::lock_guard lock(captures_mutex);
    auto capture = captures.extract(stream);
    if (!capture) fail(stream, " is not being captured");
    *graph = new CapturedWork(std::move(capture.mapped()));
  });
}

Result cuGraphInstantiateWithFlags(CapturedWork** executable, const CapturedWork* graph,
                                   u64 /*flags*/) {
  *executable = new CapturedWork(*graph);
  return Result::kSuccess;
}

Result cuGraphLaunch(const CapturedWork* executable, void* stream) {
  return guarded(Result::kLaunchFailed, [&] {
    check_stream(stream);
    for (const auto& work : *executable) enqueue(stream, work);
  });
}

Result cuGraphDestroy(CapturedWork* graph) {
  delete graph;
  return Result::kSuccess;
}

Result cuGraphExecDestroy(CapturedWork* executable) { return cuGraphDestroy(executable); }
}

}  // namespace treadle::emulator
