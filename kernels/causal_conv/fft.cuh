// A block's transform of kPoints complex points, 16 to a thread, in stages of radix 16 with an
// exchange through shared memory between them.
//
// It is that of a polynomial modulo X^kPoints - i. If the real and imaginary parts are the halves
// of a real row, a product of spectra is then a convolution of the whole rows, with no pass to
// untangle them. The inverse retraces the stages, so a spectrum is never put in order.
#pragma once

#include "causal_conv/fft_parameters.h"
#include "tile/ptx/math.cuh"
#include "tile/ptx/thread.cuh"

namespace treadle::causal_conv {

struct alignas(8) Complex {
  float real, imaginary;
};
using Points = Complex[kThreadPoints];

template <bool kConjugate>
__forceinline__ Complex times(Complex a, Complex b) {
  if (kConjugate) b.imaginary = -b.imaginary;
  return {a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real};
}

/// Multiplies by `steps` 64ths of a turn, from 0 to 31, which must be known when compiling.
template <bool kConjugate>
__forceinline__ Complex turned(Complex a, int steps) {
  constexpr float kSines[17] = {
      0.0F,         0.098017140F, 0.195090322F, 0.290284677F, 0.382683432F, 0.471396737F,
      0.555570233F, 0.634393284F, 0.707106781F, 0.773010453F, 0.831469612F, 0.881921264F,
      0.923879533F, 0.956940336F, 0.980785280F, 0.995184727F, 1.0F};
  if (steps >= 16) {
    a = kConjugate ? Complex{a.imaginary, -a.real} : Complex{-a.imaginary, a.real};
    steps -= 16;
  }
  return steps == 0 ? a : times<kConjugate>(a, {kSines[16 - steps], kSines[steps]});
}

template <int kPoints>
class Fft {
 public:
  static constexpr int kThreads = kPoints / kThreadPoints;

  /// Point i of a thread is number `thread + i * kThreads`.
  static __forceinline__ void forward(Points& points) {
#pragma unroll
    for (int i = 0; i < kThreadPoints; ++i) points[i] = turned<false>(points[i], i);
    tile::sync_block();
    descend<kPoints>(points);
  }

  /// Gives kPoints times what `forward` took.
  static __forceinline__ void inverse(Points& points) {
    tile::sync_block();
    ascend<kPoints>(points);
#pragma unroll
    for (int i = 0; i < kThreadPoints; ++i) points[i] = turned<true>(points[i], i);
  }

 private:
  /// A stage works on independent transforms of kLength points.
  template <int kLength>
  static __forceinline__ void descend(Points& points) {
    butterflies<tile::lesser(kLength, kThreadPoints) / 2, false>(points);
    if constexpr (kLength > kThreadPoints) {
      twiddle<kLength, false>(points);
      exchange<kLength, kLength / kThreadPoints>(points);
      descend<kLength / kThreadPoints>(points);
    }
  }

  template <int kLength>
  static __forceinline__ void ascend(Points& points) {
    if constexpr (kLength > kThreadPoints) {
      ascend<kLength / kThreadPoints>(points);
      exchange<kLength / kThreadPoints, kLength>(points);
      twiddle<kLength, true>(points);
    }
    butterflies<tile::lesser(kLength, kThreadPoints) / 2, true>(points);
  }

  /// Transforms of 2 x kHalf points within a thread. Their results are in bit-reversed order.
  template <int kHalf, bool kInverse>
  static __forceinline__ void butterflies(Points& points) {
    if constexpr (kInverse && kHalf > 1) butterflies<kHalf / 2, true>(points);
#pragma unroll
    for (int i = 0; i < kThreadPoints; ++i) {
      if ((i & kHalf) != 0) continue;
      const int steps = i % kHalf * (32 / kHalf);
      const Complex a = points[i];
      const Complex b = kInverse ? turned<true>(points[i + kHalf], steps) : points[i + kHalf];
      const Complex difference = {a.real - b.real, a.imaginary - b.imaginary};
      points[i] = {a.real + b.real, a.imaginary + b.imaginary};
      points[i + kHalf] = kInverse ? difference : turned<false>(difference, steps);
    }
    if constexpr (!kInverse && kHalf > 1) butterflies<kHalf / 2, false>(points);
  }

  /// Opaque, or the twiddles of every stage would be held across a loop of transforms.
  static __forceinline__ int thread() {
    auto index = static_cast<u32>(tile::thread_index());
    tile::make_opaque(index);
    return static_cast<int>(index % kThreads);
  }

  /// `parts` out of kWhole of a turn. The instructions are best within half a turn of 0.
  template <int kWhole>
  static __forceinline__ Complex root(int parts) {
    const float angle = static_cast<float>(parts) * (6.28318531F / kWhole);
    return {tile::fast_cos(angle), tile::fast_sin(angle)};
  }

  template <int kLength, bool kInverse>
  static __forceinline__ void twiddle(Points& points) {
    // The first stage also does the part of the twist that a thread's points share.
    constexpr bool kTwists = kLength == kPoints;
    const int place = thread() % (kLength / kThreadPoints);
    Complex powers[kThreadPoints];
    if constexpr (kTwists) powers[0] = root<4 * kPoints>(place);
#pragma unroll
    for (int bit = 1; bit < kThreadPoints; bit *= 2) {
      const Complex factor = root<kLength>(place * (kThreadPoints / 2 / bit));
#pragma unroll
      for (int i = 0; i < bit; ++i) {
        powers[bit + i] = i == 0 && !kTwists ? factor : times<false>(powers[i], factor);
      }
    }
#pragma unroll
    for (int i = kTwists ? 0 : 1; i < kThreadPoints; ++i) {
      points[i] = times<kInverse>(points[i], powers[i]);
    }
  }

  /// Calls `visit(i, its place in shared memory)` for each point that the thread has in a stage.
  template <int kLength, class Visit>
  static __forceinline__ void for_each_place(const Visit& visit) {
    constexpr int kStride = tile::greater(kLength / kThreadPoints, 1);
    const int index = thread();
    const int first = index / kStride * kStride * kThreadPoints + index % kStride;
    Complex* const base =
        reinterpret_cast<Complex*>(tile::shared_memory()) + first + first / kThreadPoints;
#pragma unroll
    for (int i = 0; i < kThreadPoints; ++i) {
      visit(i, base[i * kStride + i * kStride / kThreadPoints]);
    }
  }

  /// A thread writes where it last read, so one barrier is enough.
  template <int kFrom, int kTo>
  static __forceinline__ void exchange(Points& points) {
    for_each_place<kFrom>([&](int i, Complex& place) { place = points[i]; });
    if constexpr (tile::greater(kFrom, kTo) > kThreadPoints * kWarpThreads) {
      tile::sync_block();
    } else {
      tile::sync_warp();
    }
    for_each_place<kTo>([&](int i, Complex& place) { points[i] = place; });
  }
};

}  // namespace treadle::causal_conv
