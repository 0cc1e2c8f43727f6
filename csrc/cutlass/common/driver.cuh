// Errors, and the way to the driver.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include "common/abi.h"

#define FP8GEMM_TRY(expression)                                   \
  if (::fp8gemm::Error error = ::fp8gemm::describe(expression)) { \
    return error;                                                 \
  }

// Calls a driver function that is found through the runtime, so that libraries link on machines
// without a driver.
#define FP8GEMM_DRIVER(name, ...)                                                    \
  [&] {                                                                              \
    static auto* const function = ::fp8gemm::driver_function<decltype(name)>(#name); \
    return function != nullptr ? function(__VA_ARGS__) : CUDA_ERROR_NOT_SUPPORTED;   \
  }()

namespace fp8gemm {

// Python answers these two by planning again.
constexpr Error kOtherContext = "the call is in another context";
constexpr Error kClusterTooLarge = "this context cannot hold a cluster of that size";

inline Error describe(Error error) { return error; }

inline Error describe(cudaError_t status) {
  if (status == cudaSuccess) return nullptr;
  cudaGetLastError();  // The runtime is shared: leave no error behind for its other users.
  return cudaGetErrorString(status);
}

template <class Function>
Function* driver_function(char const* name) {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
  return reinterpret_cast<Function*>(function);
}

}  // namespace fp8gemm
