// Plans for part of a GPU: a green context, or a limit that the caller sets.
//
// The count of SMs decides only how work is shared out. No block waits for another outside its
// cluster, so a plan gives right results on any part of its GPU.
#pragma once

namespace treadle::runtime {

inline constexpr int kWholeGpu = 0;

/// The SMs that work on `stream` gets, or kWholeGpu. Null is the current context's stream.
int sms_of_stream(int device, void* stream);

/// While it lives, `device_facts` tells this thread of no more SMs than these. Of nested limits the
/// outermost holds, since the caller knows best where the plan will run.
class SmLimit {
 public:
  /// With `leaves_margin`, kernels of other streams are to find the remaining SMs free.
  explicit SmLimit(int sms, bool leaves_margin = false);
  SmLimit(const SmLimit&) = delete;
  SmLimit& operator=(const SmLimit&) = delete;
  ~SmLimit();

  static int of_this_thread();
  static bool leaves_margin();

 private:
  bool is_outermost_;
};

}  // namespace treadle::runtime
