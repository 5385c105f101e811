// Everything public in Treadle's C++ API.
#pragma once

#include "treadle/append.h"
#include "treadle/attention.h"
#include "treadle/causal_conv.h"
#include "treadle/delta_rule.h"
#include "treadle/error.h"
#include "treadle/graph.h"
#include "treadle/mask.h"
#include "treadle/norm.h"
#include "treadle/plan.h"
#include "treadle/pointwise.h"
#include "treadle/quantization.h"
#include "treadle/routing.h"
#include "treadle/selection.h"
#include "treadle/sparse_attention.h"
#include "treadle/system.h"
#include "treadle/tensor.h"
