// Long filters by overlap-save; see fft_parameters.h. A block makes one chunk of one row.
#pragma once

#include "causal_conv/fft.cuh"
#include "pointwise/pack.cuh"

namespace treadle::causal_conv {

template <int kPoints>
struct Spectra {
  using Transform = Fft<kPoints>;
  static constexpr int kThreads = Transform::kThreads;

  /// A filter's chunk is followed by zeros, and carries the scale of the inverse transform.
  template <class Element, bool kIsWindow>
  static __forceinline__ void compute(const FftSource& source, int channel, int batch, int chunk,
                                      Points& points) {
    const View& view = source.view;
    const int first = (source.first_chunk + chunk) * kPoints + tile::thread_index();
    const auto* at = static_cast<const pointwise::Pack<Element, 1>*>(view.data) +
                     view.offset(batch, channel, first);
    pointwise::Pack<Element, 1> values[2 * kThreadPoints] = {};
#pragma unroll
    for (int i = 0; i < (kIsWindow ? 2 : 1) * kThreadPoints; ++i) {
      if (static_cast<u32>(first + i * kThreads) < static_cast<u32>(source.tokens)) values[i] = *at;
      at += kThreads * view.token_stride;
    }
#pragma unroll
    for (int i = 0; i < kThreadPoints; ++i) {
      points[i] = {values[i].value(0) * (kIsWindow ? 1.0F : 1.0F / kPoints),
                   values[kThreadPoints + i].value(0)};
    }
    Transform::forward(points);
  }

  /// The thread's first point. The others follow at a stride of kThreads.
  static __forceinline__ Complex* kept(const FftSource& source, int channel, int batch, int chunk) {
    const i64 number = (i64{channel} * source.batch + batch) * source.chunks + chunk;
    return reinterpret_cast<Complex*>(source.spectra) + number * kPoints + tile::thread_index();
  }

  /// A kernel: each block writes one spectrum to the workspace.
  template <class Element, bool kIsWindow>
  static __forceinline__ void keep(const FftSource& source) {
    const int row = tile::block_index() / source.chunks;
    const int chunk = tile::block_index() % source.chunks;
    Points points;
    compute<Element, kIsWindow>(source, row / source.batch, row % source.batch, chunk, points);
    Complex* const to = kept(source, row / source.batch, row % source.batch, chunk);
#pragma unroll
    for (int i = 0; i < kThreadPoints; ++i) to[i * kThreads] = points[i];
  }

  template <class Element, bool kIsKept>
  static __forceinline__ void get_window(const FftSource& source, int channel, int batch, int chunk,
                                         Points& points) {
    if constexpr (kIsKept) {
      const Complex* const from = kept(source, channel, batch, chunk);
#pragma unroll
      for (int i = 0; i < kThreadPoints; ++i) points[i] = from[i * kThreads];
    } else {
      compute<Element, true>(source, channel, batch, chunk, points);
    }
  }
};

template <class Signal, class Filter, class Result, FftConfig kConfig>
__forceinline__ void convolve_long(const FftParameters& p) {
  using Source = Spectra<kConfig.points>;
  constexpr bool kSums = kConfig.sums;
  // Blocks that use the same filter run together, so that its spectra stay in cache.
  const int chunk = p.result_chunks.remainder(tile::block_index());
  const int row = p.result_chunks.divide(tile::block_index());
  const int channel = p.result_batch.divide(row);
  const int batch = p.result_batch.remainder(row);
  const int windows = kConfig.correlates ? p.signal.chunks - chunk : chunk + 1;
  const int parts = kSums ? tile::lesser(p.filter.chunks, windows) : 1;

  Points sums = {};
#pragma unroll 1
  for (int entry = 0; entry < (kSums ? p.summed : 1); ++entry) {
#pragma unroll 1
    for (int part = 0; part < parts; ++part) {
      Points signal;
      Points filter;
      Source::template get_window<Signal, kConfig.signal_is_kept>(
          p.signal, channel, batch + entry, kConfig.correlates ? chunk + part : chunk - part,
          signal);
      if constexpr (!kConfig.filter_is_kept) {
        Source::template compute<Filter, false>(p.filter, channel, entry, part, filter);
      }
#pragma unroll
      for (int i = 0; i < kThreadPoints; ++i) {
        // Keeps half of the loads back, or two whole spectra would fill all 64 registers.
        if (!kSums && i == kThreadPoints / 2) tile::sync_warp();
        if constexpr (kConfig.filter_is_kept) {
          filter[i] = Source::kept(p.filter, channel, entry, part)[i * Source::kThreads];
        }
        const Complex product = times<kConfig.correlates>(signal[i], filter[i]);
        sums[i] = kSums
                      ? Complex{sums[i].real + product.real, sums[i].imaginary + product.imaginary}
                      : product;
      }
    }
  }
  Source::Transform::inverse(sums);

  using Stored = pointwise::Pack<Result, 1>;
  const int first = chunk * kConfig.points + tile::thread_index();
  Stored* at = static_cast<Stored*>(p.result.data) + p.result.offset(batch, channel, first);
#pragma unroll
  for (int i = 0; i < kThreadPoints; ++i, at += Source::kThreads * p.result.token_stride) {
    // The half of the window in which nothing wrapped around.
    const float value = kConfig.correlates ? sums[i].real : sums[i].imaginary;
    const int token = first + i * Source::kThreads;
    // Taps past the signal's end have no gradient, not even rounding errors.
    const float kept = token < p.signal.tokens ? value : 0;
    if (token < p.result_tokens) *at = Stored::of(&kept);
  }
}

}  // namespace treadle::causal_conv
