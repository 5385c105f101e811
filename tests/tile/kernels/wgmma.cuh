// Four steps of wgmma. The host lays out shared memory (input 0, `count` bytes), A's registers
// (input 1) and the descriptors, and gets each thread's accumulator as it is.
#include "tile/ptx/thread.cuh"
#include "tile/ptx/tma.cuh"
#include "tile/ptx/wgmma.cuh"

using namespace treadle::tile;

template <int N, class Element, bool kFromRegisters, bool kTransposeA, bool kTransposeB>
__forceinline__ void multiply(const Parameters& p) {
  constexpr int kARegisters = 4 * Operand::kSteps;
  const u64 base = shared_address(shared_memory()) / 16;
  float d[N / 2];
  u32 a[kARegisters];
#pragma unroll
  for (float& value : d) pin(value = 1000);  // The first step must overwrite this.
#pragma unroll
  for (int i = 0; i < (kFromRegisters ? kARegisters : 0); ++i) {
    pin(a[i] = static_cast<const u32*>(p.inputs[1])[thread_index() * kARegisters + i]);
  }

  wgmma_fence();
#pragma unroll
  for (int step = 0; step < Operand::kSteps; ++step) {
    const u64 b = base + p.b.descriptors[step];
    if constexpr (kFromRegisters) {
      Wgmma<N>::template from_registers<Element, kTransposeB>(d, &a[4 * step], b, step > 0);
    } else {
      Wgmma<N>::template from_shared<Element, kTransposeA, kTransposeB>(
          d, base + p.a.descriptors[step], b, step > 0);
    }
  }
  wgmma_commit();
  wgmma_wait<0>();

#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    pin(d[i]);
    static_cast<float*>(p.outputs[0])[thread_index() * (N / 2) + i] = d[i];
  }
}

template <int N, class Element, bool kTransposeB>
__forceinline__ void choose_a(const Parameters& p) {
  if (p.a_in_registers) {
    multiply<N, Element, true, false, kTransposeB>(p);
  } else if (p.a.transposed) {
    multiply<N, Element, false, true, kTransposeB>(p);
  } else {
    multiply<N, Element, false, false, kTransposeB>(p);
  }
}

template <int N, class Element>
__forceinline__ void choose_b(const Parameters& p) {
  if (p.width != N) return;
  if (p.b.transposed) {
    choose_a<N, Element, true>(p);
  } else {
    choose_a<N, Element, false>(p);
  }
}

template <class Element, int... kWidths>
__forceinline__ void choose_width(const Parameters& p) {
  (choose_b<kWidths, Element>(p), ...);
}

extern "C" __global__ void __launch_bounds__(128) test(const __grid_constant__ Parameters p) {
  for (int i = thread_index(); i < p.count / 4; i += 128) {
    reinterpret_cast<u32*>(shared_memory())[i] = static_cast<const u32*>(p.inputs[0])[i];
  }
  fence_async_shared();
  sync_block();
  if (p.bfloat16) {
    choose_width<BFloat16, 8, 24, 72, 128, 176, 256>(p);
  } else {
    choose_width<Float16, 24, 128>(p);
  }
}
