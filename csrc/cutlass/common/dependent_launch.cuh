// Programmatic dependent launch. Both calls do nothing in a kernel that was launched plainly.
#pragma once

namespace fp8gemm {

// Returns once the preceding kernel has finished and its writes are visible.
__device__ __forceinline__ void wait_for_preceding_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the following kernel start its prologue. It still waits for all of this one.
__device__ __forceinline__ void release_following_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace fp8gemm
