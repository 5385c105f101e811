// Plans for part of a GPU: a green context, or a limit that the caller sets.
//
// The count of SMs decides only how work is shared out. No block waits for another outside its
// cluster, so a plan gives right results on any part of its GPU.
#pragma once

#include <optional>

namespace treadle::runtime {

inline constexpr int kWholeGpu = 0;

/// The SMs that work on `stream` gets, or kWholeGpu. Null is the current context's stream.
int sms_of_stream(int device, void* stream);

/// While it lives, `device_facts` tells this thread of no more SMs than these. Of nested limits the
/// outermost holds, since the caller knows best where the plan will run.
class SmLimit {
 public:
  explicit SmLimit(int sms);
  SmLimit(const SmLimit&) = delete;
  SmLimit& operator=(const SmLimit&) = delete;
  ~SmLimit();

  static int of_this_thread();

 private:
  std::optional<int> outer_;
};

}  // namespace treadle::runtime
