#pragma once

#include "instructions.h"
#include "tile/scalars.h"

namespace treadle::emulator {

template <class Element>
inline constexpr Format kFormatOf =
    tile::kSameType<Element, tile::BFloat16> ? Format::kBFloat16 : Format::kFloat16;

}  // namespace treadle::emulator
