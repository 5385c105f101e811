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
    descend<kPoints>(points, opaque_thread());
  }

  /// Gives kPoints times what `forward` took.
  static __forceinline__ void inverse(Points& points) {
    tile::sync_block();
    ascend<kPoints>(points, opaque_thread());
#pragma unroll
    for (int i = 0; i < kThreadPoints; ++i) points[i] = turned<true>(points[i], i);
  }

 private:
  /// A stage works on independent transforms of kLength points.
  template <int kLength>
  static __forceinline__ void descend(Points& points, int thread) {
    butterflies<tile::lesser(kLength, kThreadPoints) / 2, false>(points);
    if constexpr (kLength > kThreadPoints) {
      twiddle<kLength, false>(points, thread);
      exchange<kLength, kLength / kThreadPoints>(points, thread);
      descend<kLength / kThreadPoints>(points, thread);
    }
  }

  template <int kLength>
  static __forceinline__ void ascend(Points& points, int thread) {
    if constexpr (kLength > kThreadPoints) {
      ascend<kLength / kThreadPoints>(points, thread);
      exchange<kLength / kThreadPoints, kLength>(points, thread);
      twiddle<kLength, true>(points, thread);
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

  /// The thread's index, by way of its word of padding. If ptxas saw that two transforms have the
  /// same twiddles, it would hold them all from one to the next, and spill.
  static __forceinline__ int opaque_thread() {
    const int thread = tile::thread_index();
    auto* const padding =
        reinterpret_cast<Complex*>(tile::shared_memory()) + (thread + 1) * (kThreadPoints + 1) - 1;
    volatile int& word = *reinterpret_cast<int*>(padding);
    word = thread;
    return word & (kThreads - 1);
  }

  /// `parts` out of kWhole of a turn. The instructions are best within half a turn of 0.
  template <int kWhole>
  static __forceinline__ Complex root(int parts) {
    const float angle = static_cast<float>(parts) * (6.28318531F / kWhole);
    return {tile::fast_cos(angle), tile::fast_sin(angle)};
  }

  template <int kLength, bool kInverse>
  static __forceinline__ void twiddle(Points& points, int thread) {
    // The first stage also does the part of the twist that a thread's points share.
    constexpr bool kTwists = kLength == kPoints;
    const int place = thread % (kLength / kThreadPoints);
    // Point 4 * i + j has the frequency of its bits reversed, and gets coarse[i] * fine[j].
    Complex fine[4] = {{}, root<kLength>(8 * place), root<kLength>(4 * place)};
    fine[3] = times<false>(fine[1], fine[2]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int frequency = i / 2 + i % 2 * 2;
      const Complex coarse = root<4 * kLength>(place * (4 * frequency + (kTwists ? 1 : 0)));
      const bool is_one = i == 0 && !kTwists;
      if (!is_one) points[4 * i] = times<kInverse>(points[4 * i], coarse);
#pragma unroll
      for (int j = 1; j < 4; ++j) {
        const Complex factor = is_one ? fine[j] : times<false>(coarse, fine[j]);
        points[4 * i + j] = times<kInverse>(points[4 * i + j], factor);
      }
    }
  }

  /// Calls `visit(i, its place in shared memory)` for each point that the thread has in a stage.
  template <int kLength, class Visit>
  static __forceinline__ void for_each_place(int thread, const Visit& visit) {
    constexpr int kStride = tile::greater(kLength / kThreadPoints, 1);
    const int first = thread / kStride * kStride * kThreadPoints + thread % kStride;
    Complex* const base =
        reinterpret_cast<Complex*>(tile::shared_memory()) + first + first / kThreadPoints;
#pragma unroll
    for (int i = 0; i < kThreadPoints; ++i) {
      visit(i, base[i * kStride + i * kStride / kThreadPoints]);
    }
  }

  /// A thread writes where it last read, so one barrier is enough.
  template <int kFrom, int kTo>
  static __forceinline__ void exchange(Points& points, int thread) {
    for_each_place<kFrom>(thread, [&](int i, Complex& place) { place = points[i]; });
    if constexpr (tile::greater(kFrom, kTo) > kThreadPoints * kWarpThreads) {
      tile::sync_block();
    } else {
      tile::sync_warp();
    }
    for_each_place<kTo>(thread, [&](int i, Complex& place) { points[i] = place; });
  }
};

}  // namespace treadle::causal_conv
