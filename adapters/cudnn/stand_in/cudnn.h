// Stands in for cuDNN where a program needs it only for the handles that it passes to graphs. The
// functions have C++ linkage, so a real libcudnn in the same process is left alone.
#pragma once

#include <cstddef>
#include <new>

#if __has_include(<cuda_runtime_api.h>)
#include <cuda_runtime_api.h>
#else
using cudaStream_t = struct CUstream_st*;
#endif

#define CUDNN_MAJOR 9
#define CUDNN_MINOR 26
#define CUDNN_PATCHLEVEL 0
#define CUDNN_VERSION 92600

struct TreadleCudnnHandle {
  cudaStream_t stream = nullptr;
};
using cudnnHandle_t = TreadleCudnnHandle*;

enum cudnnStatus_t {
  CUDNN_STATUS_SUCCESS = 0,
  CUDNN_STATUS_BAD_PARAM = 2000,
  CUDNN_STATUS_ALLOC_FAILED = 4004,
};

inline namespace treadle_stand_in {

inline cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  if (handle == nullptr) return CUDNN_STATUS_BAD_PARAM;
  *handle = new (std::nothrow) TreadleCudnnHandle;
  return *handle != nullptr ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_ALLOC_FAILED;
}

inline cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  delete handle;
  return CUDNN_STATUS_SUCCESS;
}

inline cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  if (handle == nullptr) return CUDNN_STATUS_BAD_PARAM;
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

inline cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  if (handle == nullptr || stream == nullptr) return CUDNN_STATUS_BAD_PARAM;
  *stream = handle->stream;
  return CUDNN_STATUS_SUCCESS;
}

inline std::size_t cudnnGetVersion() { return CUDNN_VERSION; }

/// That of the CUDA runtime's headers, or 0 without them.
inline std::size_t cudnnGetCudartVersion() {
#ifdef CUDART_VERSION
  return CUDART_VERSION;
#else
  return 0;
#endif
}

inline const char* cudnnGetErrorString(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return "CUDNN_STATUS_SUCCESS";
  return status == CUDNN_STATUS_BAD_PARAM ? "CUDNN_STATUS_BAD_PARAM" : "CUDNN_STATUS_ALLOC_FAILED";
}

}  // namespace treadle_stand_in
