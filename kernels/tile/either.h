// std::conditional_t, for kernels, which include no system header.
#pragma once

namespace treadle::tile {

template <bool kIsFirst, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};
template <bool kIsFirst, class First, class Second>
using Either = typename Choice<kIsFirst, First, Second>::Type;

}  // namespace treadle::tile
