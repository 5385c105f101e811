// Some callers take the enumerations and their sizes from this header.
#pragma once

#include "cudnn_frontend/enums.h"
