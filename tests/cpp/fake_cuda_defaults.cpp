// Each driver function that fake_cuda.cpp does not define succeeds and does nothing.
#include "runtime/driver.h"

#define TREADLE_DEFAULT(member, symbol, parameters) \
  extern "C" [[gnu::weak]] int symbol() { return 0; }
TREADLE_DRIVER_FUNCTIONS(TREADLE_DEFAULT)
