#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace treadle::runtime {

inline constexpr std::size_t kDigestLength = 64;

/// The SHA-256 digest (FIPS 180-4), as `kDigestLength` lower-case hexadecimal digits.
std::string sha256(std::string_view message);

}  // namespace treadle::runtime
