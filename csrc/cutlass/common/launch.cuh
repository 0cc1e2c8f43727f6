// Launches a kernel that has no clusters.
#pragma once

#include <climits>

#include "common/driver.cuh"

namespace fp8gemm {

// With `overlap`, the kernel starts early and has to call wait_for_preceding_kernel.
struct Queue {
  cudaStream_t stream;
  bool overlap;
  int sm_count = 0;  // Only a SimpleStep's queue knows it.

  template <class Job>
  Error launch(void (*kernel)(Job), Job const& job, int64_t blocks, dim3 threads,
               size_t shared_bytes = 0) const {
    if (blocks > INT_MAX) return "the tensor has too many tiles";
    cudaLaunchAttribute attribute{};
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t const config{dim3(blocks), threads,    shared_bytes,
                                    stream,       &attribute, overlap};
    return describe(cudaLaunchKernelEx(&config, kernel, job));
  }
};

// A step with nothing to plan: `kLaunch` picks the kernels for a job and queues them.
template <class Job, Error (*kLaunch)(Job const&, Queue)>
class SimpleStep {
 public:
  using Arguments = Job;

  Error plan(Job const&, Options const& options, int64_t&) {
    overlap_ = options.dependent_launch, sm_count_ = options.sm_count;
    return nullptr;
  }

  Error launch(Job const& job, void*, cudaStream_t stream) const {
    return kLaunch(job, {stream, overlap_, sm_count_});
  }

 private:
  bool overlap_ = false;
  int sm_count_ = 0;
};

}  // namespace fp8gemm
