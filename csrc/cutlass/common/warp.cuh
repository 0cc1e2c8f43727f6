// A thread's place in its warp.
#pragma once

namespace fp8gemm {

constexpr int kWarpThreads = 32;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpThreads; }

// The shuffle keeps the compiler from deriving a value anew in every turn of a loop.
__device__ __forceinline__ int kept(int value) { return __shfl_sync(~0u, value, lane_index()); }

}  // namespace fp8gemm
