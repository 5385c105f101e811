// Each way of writing out an accumulator, which holds 2 A^T B. Maps 0 and 1 are A, 32 x 64, and B,
// 32 x 48, of which 40 columns count, so that the last group of 16 is half used.
//
// The scaled stores write 64 x 48 to map 2 or, the first `count` rows, to output 0. `shared_object`
// writes 64 x 40 floats, which are copied to output 0.
#include "tile/ptx/mbarrier.cuh"
#include "tile/ptx/tma.cuh"
#include "tile/tile.cuh"

using namespace treadle::tile;

constexpr int kColumns = 40;
constexpr int kWider = 48;
using LeftTile = SharedTile<BFloat16, 32, 64>;
using RightTile = SharedTile<BFloat16, 32, kWider>;
using OutputTile = SharedTile<BFloat16, 64, kWider>;
using Product = Accumulator<kColumns>;

__forceinline__ void multiply(Product& product, LeftTile a, RightTile b) {
#pragma unroll
  for (float& value : product.values) value = 1000;  // The first product must overwrite this.
  pin(product);
  wgmma_fence();
  multiply_along_rows(product, a, b, false);
  multiply_along_rows(product, a, b, true);
  wgmma_commit();
  wgmma_wait<0>();
  pin(product);
}

__forceinline__ void write_tile(const Parameters& p, const Product& product,
                                const float (&scale)[2]) {
  const OutputTile staged = {shared_address(shared_memory())};
  store_scaled(staged, 16 * warp_index(), product, scale);
  fence_async_shared();
  sync_block();
  if (thread_index() != 0) return;
  tma_store(p.maps[2], {0, 0, 0, 0, 0}, staged.address);
  tma_store_commit();
  tma_store_wait_read<0>();
}

__forceinline__ void write_rows(const Parameters& p, const Product& product,
                                const float (&scale)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = 16 * warp_index() + fragment_row(half);
    store_scaled_row(static_cast<BFloat16*>(p.outputs[0]) + row * kWider, product, half, scale,
                     row < p.count);
  }
}

__forceinline__ void write_floats(const Parameters& p, const Product& product) {
#pragma unroll
  for (int i = 0; i < Product::kCount; i += 2) {
    const int row = 16 * warp_index() + fragment_row(Product::half(i));
    const int at = row * kColumns + fragment_column() + Product::column(i);
    shared_object<Floats<2>>(shared_address(shared_memory()) +
                             4 * at) = {{product.values[i], product.values[i + 1]}};
  }
  sync_block();
  for (int i = thread_index(); i < 64 * kColumns; i += 128) {
    static_cast<float*>(p.outputs[0])[i] = reinterpret_cast<float*>(shared_memory())[i];
  }
}

extern "C" __global__ void __launch_bounds__(128) test(const __grid_constant__ Parameters p) {
  const LeftTile a = {shared_address(shared_memory()) + 2 * OutputTile::kBytes};
  const RightTile b = {a[1].address};
  const u32 barrier = b[1].address;
  if (thread_index() == 0) {
    mbarrier_init(barrier, 1);
    fence_mbarrier_init();
    mbarrier_arrive_expecting(barrier, a.kBytes + b.kBytes);
    tma_load(a.address, p.maps[0], {0, 0, 0, 0, 0}, barrier);
    tma_load(b.address, p.maps[1], {0, 0, 0, 0, 0}, barrier);
  }
  sync_block();
  mbarrier_wait(barrier, 0);

  Product product;
  multiply(product, a, b);
  const float scale[2] = {2, 3};
  switch (p.action) {
    case Action::kStoreScaled:
      return write_tile(p, product, scale);
    case Action::kStoreScaledRows:
      return write_rows(p, product, scale);
    default:
      return write_floats(p, product);
  }
}
