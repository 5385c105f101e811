// The custom call `treadle`. Its attribute `request` names its operands and results, and one more
// result is the workspace, if the plan needs any.
#pragma once

#include "xla/ffi.h"

namespace treadle::xla {

ffi::Failure handle_on_cpu(ffi::Call* call) noexcept;

/// Serves the initialise stage too. Kernels are loaded there, before any GPU has begun to wait for
/// another and outside any capture, so that the execute stage only launches.
ffi::Failure handle_on_gpu(ffi::Call* call) noexcept;

}  // namespace treadle::xla
