// Segments of a gradient whose columns are first multiplied by the weights' channel scales. Those
// lie along the sum of the backward product, where no kernel could apply them.
#pragma once

#include "quantize/kernels.cuh"

namespace fp8gemm::quantize {

// The arguments, under the rules of common/abi.h. The job's input has whole, aligned vectors.
struct WeighedJob {
  Job job;
  float const* weights;   // A contiguous row of them for each owner.
  int64_t const* owners;  // If not null, each row's. Any other number gives the first one's.
  alignas(8) unsigned owner_count;
};

// `weights_of(i)` points to all those of the patch's row i.
template <class Patch, class WeightsOf>
__device__ __forceinline__ void store_weighed_segments(Job const& job, Patch const& patch,
                                                       WeightsOf weights_of) {
#pragma unroll
  for (int i = 0; i < Patch::kRows; ++i) {
    bool const is_inside = i < patch.rows_inside(job);
    Vector<float> weights{};
    if (is_inside) weights = *reinterpret_cast<Vector<float> const*>(weights_of(i) + patch.column);
    auto const value = [&](int j) { return patch.values_of(i)(j) * weights[j]; };
    Magnitude largest = largest_of(value);
#pragma unroll
    for (int distance = 1; distance < kPatchesAcross; distance *= 2) {
      largest = max(largest, __shfl_xor_sync(~0u, largest, distance));
    }
    float const scale = scale_for(job, largest);
    store_if(is_inside, job.data + (patch.row + i) * job.pitch + patch.column,
             to_fp8(Format::kE4m3, 1.0f / scale, value));
    if (is_inside && patch.column % kScaleBlock == 0) {
      job.scaling.scale[patch.column / kScaleBlock * job.scaling.scale_pitch + patch.row + i] =
          scale;
    }
  }
}

template <class Element>
using Shallow = Patch<Element, false, 2>;

template <class Element>
__global__ void __launch_bounds__(kTileThreads)
    quantize_weighed(__grid_constant__ WeighedJob const weighed) {
  Job const& job = weighed.job;
  Shallow<Element> patch(job, blockIdx.x);
  join_chain();
  patch.load_whole(job);
  store_weighed_segments(job, patch, [&](int i) {
    uint64_t const owner = weighed.owners == nullptr ? 0 : weighed.owners[patch.row + i];
    return weighed.weights + (owner < weighed.owner_count ? owner * job.columns : 0);
  });
}

inline Error launch_weighed(WeighedJob const& weighed, Queue queue) {
  auto* kernel = quantize_weighed<float>;
  if (weighed.job.type == DataType::kFloat16) kernel = quantize_weighed<__half>;
  if (weighed.job.type == DataType::kBFloat16) kernel = quantize_weighed<__nv_bfloat16>;
  return launch_tiles<Shallow<float>>(kernel, weighed, weighed.job, queue);
}

using WeighedStep = SimpleStep<WeighedJob, launch_weighed>;

}  // namespace fp8gemm::quantize
