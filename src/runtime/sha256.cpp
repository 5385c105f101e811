#include "runtime/sha256.h"

#include <array>
#include <bit>
#include <cstdint>

namespace treadle::runtime {
namespace {

using Word = std::uint32_t;
using State = std::array<Word, 8>;

constexpr std::size_t kBlockBytes = 64;

/// The first 32 bits after the point of the square or cube root of `number`.
constexpr Word root_fraction(unsigned number, int degree) {
  const __uint128_t scaled = __uint128_t{number} << (32 * degree);
  std::uint64_t root = 0;
  for (int bit = 35; bit >= 0; --bit) {
    const __uint128_t trial = root | (std::uint64_t{1} << bit);
    if (trial * trial * (degree == 3 ? trial : 1) <= scaled) root |= std::uint64_t{1} << bit;
  }
  return static_cast<Word>(root);
}

/// The standard takes its constants from the roots of the first primes.
template <std::size_t kCount>
constexpr std::array<Word, kCount> prime_root_fractions(int degree) {
  std::array<Word, kCount> words = {};
  std::size_t found = 0;
  for (unsigned number = 2; found < kCount; ++number) {
    unsigned divisor = 2;
    while (number % divisor != 0) ++divisor;
    if (divisor == number) words[found++] = root_fraction(number, degree);
  }
  return words;
}

constexpr State kInitialState = prime_root_fractions<8>(2);
constexpr auto kRoundConstants = prime_root_fractions<64>(3);

void absorb_block(State& state, std::string_view block) {
  using std::rotr;
  std::array<Word, 64> schedule = {};
  for (std::size_t i = 0; i < kBlockBytes; ++i) {
    schedule[i / 4] = (schedule[i / 4] << 8) | static_cast<unsigned char>(block[i]);
  }
  for (std::size_t i = 16; i < schedule.size(); ++i) {
    const Word x = schedule[i - 15];
    const Word y = schedule[i - 2];
    schedule[i] = schedule[i - 16] + (rotr(x, 7) ^ rotr(x, 18) ^ (x >> 3)) + schedule[i - 7] +
                  (rotr(y, 17) ^ rotr(y, 19) ^ (y >> 10));
  }
  State working = state;
  for (std::size_t i = 0; i < schedule.size(); ++i) {
    const auto [a, b, c, d, e, f, g, h] = working;
    const Word first = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) +
                       kRoundConstants[i] + schedule[i];
    const Word second = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    working = {first + second, a, b, c, d + first, e, f, g};
  }
  for (std::size_t i = 0; i < state.size(); ++i) state[i] += working[i];
}

/// Returns the bytes that do not fill a block.
std::string_view absorb(State& state, std::string_view bytes) {
  for (; bytes.size() >= kBlockBytes; bytes.remove_prefix(kBlockBytes)) absorb_block(state, bytes);
  return bytes;
}

}  // namespace

std::string sha256(std::string_view message) {
  State state = kInitialState;
  std::string tail(absorb(state, message));
  tail += '\x80';
  while (tail.size() % kBlockBytes != kBlockBytes - 8) tail += '\0';
  const std::uint64_t bits = message.size() * 8;
  for (int shift = 56; shift >= 0; shift -= 8) tail += static_cast<char>(bits >> shift);
  absorb(state, tail);

  std::string digest;
  for (const Word word : state) {
    for (int shift = 28; shift >= 0; shift -= 4) digest += "0123456789abcdef"[(word >> shift) & 15];
  }
  return digest;
}

}  // namespace treadle::runtime
