// RMSNorm and quantisation in one pass. A block holds a row in its registers.
#pragma once

#include "common/launch.cuh"
#include "quantize/kernels.cuh"

namespace fp8gemm::quantize {

// The arguments, under the rules of common/abi.h. The job has a scale per row, per segment, or a
// given one. Without a place for scales, its data is bf16 and its pitch counts elements.
struct NormJob {
  Job job;
  void const* weight;    // Contiguous.
  DataType weight_type;  // That of x, or FP32.
  alignas(8) float epsilon;
};

constexpr int kNormVectors = 2;  // Per thread.

// In an order that depends on the row's length alone. A kernel may call this once.
__device__ __forceinline__ float sum_over_block(float own) {
  __shared__ float by_warp[kWarpThreads];
  auto over_warp = [](float value) {
#pragma unroll
    for (int distance = kWarpThreads / 2; distance != 0; distance /= 2) {
      value += __shfl_xor_sync(~0u, value, distance);
    }
    return value;
  };
  unsigned const lane = lane_index();
  own = over_warp(own);
  if (lane == 0) by_warp[threadIdx.x / kWarpThreads] = own;
  __syncthreads();
  return over_warp(lane < blockDim.x / kWarpThreads ? by_warp[lane] : 0.0f);
}

// A thread's share of a normalised row. What lies past the row's end is zero.
class NormalisedRow {
 public:
  template <class Element, class Weight>
  __device__ __forceinline__ void load(NormJob const& norm) {
    Job const& job = norm.job;
    auto const count_of = [&](int i) { return job.columns - column_of(i); };
    int const step = blockDim.x * kWidth;
    Vector<Element> x[kNormVectors];
    Vector<Weight> weight[kNormVectors];
    auto const* const row = static_cast<Element const*>(job.x) + blockIdx.x * job.row_stride;
    quantize::load(x, row + column_of(0) * job.column_stride, job.column_stride,
                   step * job.column_stride, count_of);
    quantize::load(weight, static_cast<Weight const*>(norm.weight) + column_of(0), 1, step,
                   count_of);
    float squares = 0.0f;
    for_each([&](int i, int j) { squares = fmaf(x[i][j], x[i][j], squares); });
    float const factor = rsqrtf(sum_over_block(squares) / job.columns + norm.epsilon);
    for_each([&](int i, int j) { values_[i][j] = x[i][j] * factor * weight[i][j]; });
  }

  __device__ __forceinline__ void store_wide(Job const& job) const {
    auto* const row = reinterpret_cast<__nv_bfloat16*>(job.data) + blockIdx.x * job.pitch;
    Vector<__nv_bfloat16> wide[kNormVectors];
    for_each([&](int i, int j) {
      reinterpret_cast<__nv_bfloat16*>(wide[i].words)[j] = __float2bfloat16_rn(values_[i][j]);
    });
#pragma unroll
    for (int i = 0; i < kNormVectors; ++i) {
      if (column_of(i) >= job.columns) continue;
      *reinterpret_cast<uint4*>(row + column_of(i)) = wide[i].words[0];
    }
  }

  __device__ __forceinline__ void store_segments(Job const& job) const {
#pragma unroll
    for (int i = 0; i < kNormVectors; ++i) {
      Magnitude largest = largest_of(values_of(i));
#pragma unroll
      for (int distance = 1; distance < kScaleBlock / kWidth; distance *= 2) {
        largest = max(largest, __shfl_xor_sync(~0u, largest, distance));
      }
      float const scale = scale_for(job, largest);
      int const column = column_of(i);
      store(job, blockIdx.x, column, 1.0f / scale, values_of(i));
      if (column % kScaleBlock == 0 && column < job.columns) {
        job.scaling.scale[column / kScaleBlock * job.scaling.scale_pitch + blockIdx.x] = scale;
      }
    }
  }

  __device__ __forceinline__ void store_whole(Job const& job) const {
    Magnitude largest = 0;
#pragma unroll
    for (int i = 0; i < kNormVectors; ++i) largest = max(largest, largest_of(values_of(i)));
    float const* const given = job.scaling.given_scale;
    float const scale = given != nullptr ? *given : scale_for(job, largest_along_x(largest));
#pragma unroll
    for (int i = 0; i < kNormVectors; ++i) {
      store(job, blockIdx.x, column_of(i), 1.0f / scale, values_of(i));
    }
    if (threadIdx.x == 0 && (given == nullptr || blockIdx.x == 0)) {
      job.scaling.scale[blockIdx.x] = scale;
    }
  }

 private:
  __device__ __forceinline__ static int column_of(int i) {
    return (i * blockDim.x + threadIdx.x) * kWidth;
  }

  template <class Visit>
  __device__ __forceinline__ static void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kNormVectors * kWidth; ++i) visit(i / kWidth, i % kWidth);
  }

  struct Values {
    float const* first;
    __device__ __forceinline__ float operator()(int j) const { return first[j]; }
  };
  __device__ __forceinline__ Values values_of(int i) const { return {values_[i]}; }

  float values_[kNormVectors][kWidth];
};

template <class Element, class Weight>
__global__ void __launch_bounds__(kMostThreads) normalise(__grid_constant__ NormJob const norm) {
  NormalisedRow row;
  join_chain();
  row.load<Element, Weight>(norm);
  if (norm.job.scaling.scale == nullptr) {
    row.store_wide(norm.job);
  } else if (norm.job.granularity == Granularity::kSegment) {
    row.store_segments(norm.job);
  } else {
    row.store_whole(norm.job);
  }
}

inline Error launch_norm(NormJob const& norm, Queue queue) {
  constexpr int kWarpColumns = kWarpThreads * kNormVectors * kWidth;
  int64_t const threads = (norm.job.columns + kWarpColumns - 1) / kWarpColumns * kWarpThreads;
  if (threads > kMostThreads) return "the rows are too long to normalise";
  bool const wide_weight = norm.weight_type == DataType::kFloat32;
  auto* kernel = normalise<float, float>;
  if (norm.job.type == DataType::kFloat16) {
    kernel = wide_weight ? normalise<__half, float> : normalise<__half, __half>;
  } else if (norm.job.type == DataType::kBFloat16) {
    using Element = __nv_bfloat16;
    kernel = wide_weight ? normalise<Element, float> : normalise<Element, Element>;
  }
  return queue.launch(kernel, norm, norm.job.rows, threads);
}

using NormStep = SimpleStep<NormJob, launch_norm>;

}  // namespace fp8gemm::quantize
