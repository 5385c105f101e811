// What the files of the stand-in driver share.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <string>

#include "fault.h"

namespace treadle::emulator {

/// CUresult.
enum class Result : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kNotFound = 500,
  kLaunchFailed = 719,
};

/// Makes `message` what cuGetErrorString says of `result` on this thread.
Result remember(Result result, const std::string& message);

/// Runs the body of an entry point. If it throws, returns `failure` with the exception's text.
template <class Body>
Result guarded(Result failure, Body body) {
  try {
    body();
    return Result::kSuccess;
  } catch (const std::exception& error) {
    return remember(failure, error.what());
  }
}

/// The device of this thread's current context. Reports if there is none.
int current_device();

/// Reports unless `stream` is a default stream, or a live one of the current device.
void check_stream(const void* stream);

bool is_captured(const void* stream);

/// Does `work` now, or if the stream is being captured, at each launch of that graph.
void enqueue(const void* stream, std::function<void()> work);

/// Those of the stream's context.
int sm_count(const void* stream);

/// 90 for compute capability 9.0.
int capability();

std::atomic<u64>& seed();

}  // namespace treadle::emulator
