// The emulator's version of kernels/tile/ptx/library.cuh.
#pragma once

namespace treadle::tile::library {

#define TREADLE_FUNCTION(name)                                  \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
TREADLE_FUNCTION(fabs)
TREADLE_FUNCTION(ceil)
TREADLE_FUNCTION(floor)
TREADLE_FUNCTION(exp)
TREADLE_FUNCTION(expm1)
TREADLE_FUNCTION(log)
TREADLE_FUNCTION(log1p)
TREADLE_FUNCTION(sqrt)
TREADLE_FUNCTION(sin)
TREADLE_FUNCTION(cos)
TREADLE_FUNCTION(tan)
TREADLE_FUNCTION(tanh)
TREADLE_FUNCTION(erf)
TREADLE_FUNCTION(erfc)
#undef TREADLE_FUNCTION

inline float rsqrt(float x) { return 1 / sqrt(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float pow(float a, float b) { return __builtin_powf(a, b); }
inline double pow(double a, double b) { return __builtin_pow(a, b); }
inline float fmod(float a, float b) { return __builtin_fmodf(a, b); }
inline double fmod(double a, double b) { return __builtin_fmod(a, b); }

}  // namespace treadle::tile::library
