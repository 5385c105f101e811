// cuDNN Frontend's graph API, served by Treadle. See docs/cudnn.md.
#pragma once

#include <cudnn.h>

// Callers rely on this header to bring these in.
#include <algorithm>
#include <cassert>
#include <cmath>
#include <cstring>
#include <iostream>
#include <numeric>
#include <sstream>
#include <tuple>
#include <unordered_set>

#include "cudnn_frontend/graph.h"
#include "cudnn_frontend/score_modifiers.h"
#include "cudnn_frontend_version.h"
