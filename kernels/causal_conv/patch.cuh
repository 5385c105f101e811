// A thread's piece of a tensor: a few tokens of a few channels, with a halo on either side.
//
// Halos are read again, from cache, so that no thread waits for another. Each load and store finds
// out for itself whether it can use vectors, so any strides and addresses will do.
#pragma once

#include "causal_conv/scalars.cuh"
#include "pointwise/pack.cuh"

namespace treadle::causal_conv {

struct Place {
  int batch, channel, token;

  [[nodiscard]] constexpr Place moved(int tokens) const { return {batch, channel, token + tokens}; }
};

/// What lies outside reads as 0, and is not written.
struct Extent {
  int channels, tokens;
};

/// Holds the tokens from -kBefore to kConfig.tokens + kAfter, as they are stored.
template <class Element, Config kConfig, int kBefore = 0, int kAfter = 0>
class Patch {
 public:
  static constexpr int kTokens = kBefore + kConfig.tokens + kAfter;

  __forceinline__ void load(const View& view, Place place, Extent extent) {
    Element* const origin = origin_of(view, place);
#pragma unroll
    for (Pack& pack : packs_) pack = {};
    if (takes_vectors(view, origin, place, extent)) {
      return for_each_pack(view, origin, place, extent,
                           [](Pack* address, Pack& pack) { pack = *address; });
    }
    for_each_element(view, origin, place, extent, [&](Bits* address, Word& word, int shift) {
      word |= static_cast<Word>(Word{*address} << shift);
    });
  }

  __forceinline__ void store(const View& view, Place place, Extent extent) {
    Element* const origin = origin_of(view, place);
    if (takes_vectors(view, origin, place, extent)) {
      return for_each_pack(view, origin, place, extent,
                           [](Pack* address, Pack& pack) { *address = pack; });
    }
    for_each_element(view, origin, place, extent, [&](Bits* address, Word& word, int shift) {
      *address = static_cast<Bits>(word >> shift);
    });
  }

  /// One channel, from the start of the halo.
  __forceinline__ void widen(int channel, float (&values)[kTokens]) const {
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const int token = i - kBefore + kLead;
      values[i] =
          kAlong ? packs_[token / kVector].value(token % kVector) : packs_[token].value(channel);
    }
  }

  /// `compute(channel, values)` gives the tokens of one channel.
  template <class Compute>
  __forceinline__ void fill(const Compute& compute) {
    // Channels that share a word are rounded together, and no others are held meanwhile.
    constexpr int kTogether = kAlong ? 1 : Pack::kPerWord;
#pragma unroll
    for (int first = 0; first < kConfig.channels; first += kTogether) {
      float values[kTogether][kTokens];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) compute(first + i, values[i]);
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        if constexpr (kAlong) {
          packs_[i] = Pack::of(values[0] + i * kVector);
        } else {
          const float pair[2] = {values[0][i], values[kTogether - 1][i]};
          packs_[i].words[first / kTogether] =
              pointwise::Pack<Element, kTogether>::of(pair).words[0];
        }
      }
    }
  }

 private:
  static constexpr bool kAlong = kConfig.along_tokens;
  static constexpr int kVector =
      kAlong ? tile::lesser<int>(16 / sizeof(Element), kConfig.tokens) : kConfig.channels;
  static constexpr int kPackTokens = kAlong ? kVector : 1;
  static constexpr int kLead = tile::round_up(kBefore, kPackTokens);
  static constexpr int kPacks = tile::ceil_div(kLead + kConfig.tokens + kAfter, kPackTokens);

  using Pack = pointwise::Pack<Element, kVector>;
  using Word = typename Pack::Word;
  using Bits = decltype(pointwise::unsigned_value<sizeof(Element)>());

  static constexpr int token_of(int pack) { return pack * kPackTokens - kLead; }
  static constexpr bool is_below(int index, int count) {
    return static_cast<u32>(index) < static_cast<u32>(count);
  }

  static __forceinline__ Element* origin_of(const View& view, Place place) {
    return static_cast<Element*>(view.data) + view.offset(place.batch, place.channel, place.token);
  }

  /// Keeps the compiler from holding each multiple of a stride in registers across a run.
  static __forceinline__ i64 opaque(i64 stride) {
    auto low = static_cast<u32>(stride);
    tile::make_opaque(low);
    return stride >> 32 << 32 | low;
  }

  /// Whether every pack is aligned, and lies wholly inside or wholly outside.
  static __forceinline__ bool takes_vectors(const View& view, Element* origin, Place place,
                                            Extent extent) {
    if constexpr (kVector == 1) return true;
    const bool is_aligned = reinterpret_cast<u64>(origin) % alignof(Pack) == 0;
    if constexpr (kAlong) {
      const int left = extent.tokens - place.token;
      return is_aligned && view.token_stride == 1 &&
             (place.token >= kLead || place.token % kVector == 0) &&
             (left >= token_of(kPacks) || left % kVector == 0);
    }
    return is_aligned && view.channel_stride == 1 && view.token_stride % kVector == 0 &&
           place.channel + kVector <= extent.channels;
  }

  template <class Visit>
  __forceinline__ void for_each_pack(const View& view, Element* origin, Place place, Extent extent,
                                     const Visit& visit) {
    const i64 stride = kPackTokens > 1 ? 1 : opaque(view.token_stride);
    Element* at = origin - kLead * stride;
#pragma unroll
    for (int i = 0; i < kPacks; ++i, at += kPackTokens * stride) {
      if (is_below(place.token + token_of(i), extent.tokens)) {
        visit(reinterpret_cast<Pack*>(at), packs_[i]);
      }
    }
  }

  template <class Visit>
  __forceinline__ void for_each_element(const View& view, Element* origin, Place place,
                                        Extent extent, const Visit& visit) {
    const i64 stride = opaque(view.token_stride);
    Bits* row = reinterpret_cast<Bits*>(origin) - kBefore * stride;
    const auto visit_at = [&](Bits* address, Pack& pack, int element) {
      visit(address, pack.words[element / Pack::kPerWord],
            element % Pack::kPerWord * 8 * static_cast<int>(sizeof(Element)));
    };
    if constexpr (kAlong) {
#pragma unroll
      for (int i = -kBefore; i < kConfig.tokens + kAfter; ++i, row += stride) {
        if (!is_below(place.token + i, extent.tokens)) continue;
        visit_at(row, packs_[(i + kLead) / kVector], (i + kLead) % kVector);
      }
    } else {
      // Only a misaligned address comes here. Unrolled, this would set the kernel's registers, so
      // the packs take turns in the first place.
#pragma unroll 1
      for (int i = -kBefore; i < kConfig.tokens + kAfter; ++i, row += stride) {
        Pack pack = packs_[0];
#pragma unroll
        for (int channel = 0; channel < kVector; ++channel) {
          if (is_below(place.token + i, extent.tokens) &&
              place.channel + channel < extent.channels) {
            visit_at(row + channel * view.channel_stride, pack, channel);
          }
        }
#pragma unroll
        for (int j = 0; j < kPacks; ++j)
          packs_[j] = j + 1 < kPacks ? packs_[(j + 1) % kPacks] : pack;
      }
    }
  }

  Pack packs_[kPacks];
};

/// Any `kCount` elements of one row.
template <class Element, int kCount>
using Piece = Patch<Element, Config{.along_tokens = true, .tokens = kCount & -kCount}, 0,
                    kCount - (kCount & -kCount)>;

/// `kCount` taps of one filter, from `first` on. Those outside it are 0.
template <class Weight, int kCount>
__forceinline__ void load_taps(const View& view, int channel, int first, Extent extent,
                               float (&taps)[kCount]) {
  Piece<Weight, kCount> piece;
  piece.load(view, {0, tile::lesser(channel, extent.channels - 1), first}, extent);
  piece.widen(0, taps);
}

}  // namespace treadle::causal_conv
