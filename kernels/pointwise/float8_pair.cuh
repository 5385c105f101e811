// `tile::pack_float8` for kernels that also run on GPUs without the instruction.
#pragma once

#include "tile/ptx/math.cuh"
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
#include "pointwise/functions.cuh"
#endif

namespace treadle::pointwise {

template <class Float8>
__forceinline__ tile::u16 float8_pair(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
  return static_cast<tile::u16>(narrow_pair<Float8>(low, high));
#else
  return tile::pack_float8<Float8>(low, high);
#endif
}

}  // namespace treadle::pointwise
