// What the host tells the kernels of the FFT form.
//
// Rows are cut into chunks of as many tokens as a transform has complex points. A chunk of a result
// is a sum of products, each of the spectrum of a *window* of two chunks of a signal and that of
// one chunk of a filter. For the weight's gradient, x is the filter and the batch is summed over.
#pragma once

#include "causal_conv/parameters.h"

namespace treadle::causal_conv {

inline constexpr int kThreadPoints = 16;
inline constexpr int kFewestPoints = kThreadPoints * kWarpThreads;
inline constexpr int kMostPoints = 8192;

/// A complex point is 8 bytes. One in 17 is padding, against bank conflicts.
constexpr int fft_shared_bytes(int points) { return 8 * (points + points / kThreadPoints); }

struct FftSource {
  View view;
  int tokens;
  /// Batch entries; 1 for the weight.
  int batch;
  int chunks;
  /// The chunk that window 0 starts at.
  int first_chunk;
  /// (channels, batch, chunks, points) complex, if they are kept in the workspace.
  float* spectra;
};

struct FftParameters {
  FftSource signal, filter;
  View result;
  int result_tokens;
  tile::Divisor result_batch, result_chunks;
  /// Batch entries that are summed over.
  int summed;
};

struct FftConfig {
  int points = kFewestPoints;
  /// Whether the result is a gradient.
  bool correlates = false;
  bool signal_is_kept = false;
  bool filter_is_kept = false;
  /// False if each chunk of the result has just one product.
  bool sums = false;
};

}  // namespace treadle::causal_conv
