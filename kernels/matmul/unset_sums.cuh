#pragma once

namespace treadle::matmul {

/// For sums that the first wgmma overwrites. Before 12.9, ptxas serialises the products unless they
/// have some value.
template <class Sum, int kCount>
__forceinline__ void define_if_needed([[maybe_unused]] Sum (&sums)[kCount]) {
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
#pragma unroll
  for (Sum& sum : sums) sum = 0;
#endif
}

}  // namespace treadle::matmul
