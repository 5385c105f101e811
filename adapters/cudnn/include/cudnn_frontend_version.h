#pragma once

// The release of cuDNN Frontend whose interface Treadle offers.
#define CUDNN_FRONTEND_MAJOR_VERSION 1
#define CUDNN_FRONTEND_MINOR_VERSION 29
#define CUDNN_FRONTEND_PATCH_VERSION 0
#define CUDNN_FRONTEND_VERSION 12900

/// Tells this header from NVIDIA's.
#define CUDNN_FRONTEND_IS_TREADLE 1
