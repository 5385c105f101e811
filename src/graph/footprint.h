// Decides exactly whether strided tensors share memory, so that interleaved slices of one buffer
// can be told from a real clash. Nothing here allocates.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace treadle::graph {

inline constexpr int kMaxRank = 8;
/// No tensor spans more, which keeps sums of sizes and addresses far from overflow.
inline constexpr std::int64_t kMaxBytes = std::int64_t{1} << 48;

/// The bytes that a tensor occupies, counted from its address.
class Footprint {
 public:
  /// Occupies nothing.
  Footprint() = default;
  /// One run of bytes.
  explicit Footprint(std::int64_t bytes) : element_bytes_(bytes), span_(bytes) {}
  /// At most `kMaxRank` dims. Strides are in elements, and ignored where the dim is 1.
  Footprint(int element_bytes, std::span<const std::int64_t> dims,
            std::span<const std::int64_t> strides);

  /// From the first byte to the last, gaps included.
  [[nodiscard]] std::int64_t span() const { return span_; }
  [[nodiscard]] bool empty() const { return span_ == 0; }

  /// Whether two elements share an address.
  [[nodiscard]] bool overlaps_itself() const;

  /// Whether a byte is shared with `other`, which starts `distance` bytes after this one.
  [[nodiscard]] bool overlaps(const Footprint& other, std::int64_t distance) const {
    return distance < span_ && distance > -other.span_ && !empty() && !other.empty() &&
           shares_byte(other, distance);
  }

  /// The multiples of `step` from 0 to `step * last`.
  struct Axis {
    std::int64_t step;
    std::int64_t last;
  };

 private:
  [[nodiscard]] bool shares_byte(const Footprint& other, std::int64_t distance) const;

  std::array<Axis, kMaxRank> axes_ = {};
  int axis_count_ = 0;
  std::int64_t element_bytes_ = 0;
  std::int64_t span_ = 0;
};

}  // namespace treadle::graph
