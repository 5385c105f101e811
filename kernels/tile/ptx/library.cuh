// CUDA's mathematical library, for float and double. Each function is within a few last bits.
#pragma once

namespace treadle::tile::library {

#define TREADLE_FUNCTION(name)                                 \
  __forceinline__ float name(float x) { return ::name##f(x); } \
  __forceinline__ double name(double x) { return ::name(x); }
TREADLE_FUNCTION(fabs)
TREADLE_FUNCTION(ceil)
TREADLE_FUNCTION(floor)
TREADLE_FUNCTION(exp)
TREADLE_FUNCTION(expm1)
TREADLE_FUNCTION(log)
TREADLE_FUNCTION(log1p)
TREADLE_FUNCTION(sqrt)
TREADLE_FUNCTION(rsqrt)
TREADLE_FUNCTION(sin)
TREADLE_FUNCTION(cos)
TREADLE_FUNCTION(tan)
TREADLE_FUNCTION(tanh)
TREADLE_FUNCTION(erf)
TREADLE_FUNCTION(erfc)
#undef TREADLE_FUNCTION

__forceinline__ float pow(float a, float b) { return ::powf(a, b); }
__forceinline__ double pow(double a, double b) { return ::pow(a, b); }
__forceinline__ float fmod(float a, float b) { return ::fmodf(a, b); }
__forceinline__ double fmod(double a, double b) { return ::fmod(a, b); }

}  // namespace treadle::tile::library
