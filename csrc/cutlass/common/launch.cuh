// Launches a kernel that has no clusters.
#pragma once

#include <climits>

#include "common/export.cuh"

namespace fp8gemm {

// With `overlap`, the kernel starts early and has to call wait_for_preceding_kernel.
template <class Job>
Error launch_simple(void (*kernel)(Job), Job const& job, int64_t blocks, dim3 threads, void* stream,
                    bool overlap, size_t shared_bytes = 0) {
  if (blocks > INT_MAX) return "the tensor has too many tiles";
  cudaLaunchAttribute attribute{cudaLaunchAttributeProgrammaticStreamSerialization};
  attribute.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t const config{
      dim3(blocks), threads, shared_bytes, static_cast<cudaStream_t>(stream), &attribute, overlap};
  return describe(cudaLaunchKernelEx(&config, kernel, job));
}

}  // namespace fp8gemm
