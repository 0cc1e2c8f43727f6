// A matrix and its transpose from one read. Training multiplies every activation, gradient and
// weight both ways.
#pragma once

#include "quantize/weighed.cuh"

namespace fp8gemm::quantize {

// The arguments, under the rules of common/abi.h. Each job has segments or blocks, and the first
// has blocks only if the second has.
struct BothWays {
  Job job;
  Job transposed;  // Its input is not read, and the first job's has whole, aligned vectors.
  // If not null, each tile's sums of columns: a row for every 128 of x's. It needs segments.
  float* sums;
  int32_t const* end;  // If not null, tiles that start at or beyond this row are left unwritten.
  // If not null, the first job's columns are multiplied by these. It needs segments in both.
  float const* weights;
};

struct BothWaysJob {
  BothWays out;
  int64_t const* sources;  // If not null, the rows of x to take: see Patch::load_whole.
  alignas(8) int source_rows;
};

template <class Element>
using Square = Patch<Element, false, kWidth>;

// A tile's columns. Each lies in the patches of sixteen threads, two to a warp.
class Columns {
 public:
  template <class Element>
  __device__ __forceinline__ void store_as_segments(BothWays const& both,
                                                    Square<Element> const& patch) {
    measure(patch, both.sums != nullptr);
    sync_block();
    if (threadIdx.x < kScaleBlock) find_scale(both, patch.row / kScaleBlock, first_column(patch));
    sync_block();
    store(both.transposed, patch.afresh(), [&](int column) { return inverses_[column]; });
  }

  template <class Element>
  __device__ __forceinline__ void store_as_block(Job const& job, Square<Element> const& patch,
                                                 float scale) {
    float const inverse = 1.0f / scale;
    store_block_scale(job, patch.column, patch.row, scale);
    store(job, patch, [=](int) { return inverse; });
  }

 private:
  static constexpr int kWarps = kTileThreads / kWarpThreads;

  __device__ __forceinline__ static int own_band() { return threadIdx.x / kPatchesAcross; }
  __device__ __forceinline__ static int own_strip() { return threadIdx.x % kPatchesAcross; }

  template <class Patch>
  __device__ __forceinline__ static int first_column(Patch const& patch) {
    return patch.column - own_strip() * kWidth;
  }

  template <class Patch>
  __device__ __forceinline__ static auto values_of(Patch const& patch, int j) {
    return [&patch, j](int i) { return patch.values_of(i)(j); };
  }

  // Swizzled, so that neither the strips nor the bands of a warp share a bank.
  __device__ __forceinline__ uint2& staged(int column, int band) {
    return staged_[column][band ^ column / kWidth];
  }

  template <class Patch>
  __device__ __forceinline__ void measure(Patch const& patch, bool with_sums) {
    bool const reports = own_band() % 2 == 0;
    auto const by_column = patch.largest_by_column();
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      Magnitude largest = __float_as_uint(by_column[j]) << 1 >> 1;
      largest = max(largest, __shfl_xor_sync(~0u, largest, kPatchesAcross));
      if (reports) largest_[own_band() / 2][own_strip() * kWidth + j] = largest;
    }
    if (!with_sums) return;
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      float sum = 0.0f;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sum += values_of(patch, j)(i);
      sum += __shfl_xor_sync(~0u, sum, kPatchesAcross);
      if (reports) sums_[own_band() / 2][own_strip() * kWidth + j] = sum;
    }
  }

  __device__ __forceinline__ void find_scale(BothWays const& both, int tile_row, int first) {
    Magnitude largest = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) largest = max(largest, largest_[warp][threadIdx.x]);
    Job const& job = both.transposed;
    float const scale = scale_for(job, largest);
    inverses_[threadIdx.x] = 1.0f / scale;
    int const column = first + threadIdx.x;
    if (column >= job.rows) return;
    job.scaling.scale[tile_row * job.scaling.scale_pitch + column] = scale;
    if (both.sums == nullptr) return;
    float sum = 0.0f;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += sums_[warp][threadIdx.x];
    both.sums[int64_t(tile_row) * job.rows + column] = sum;
  }

  // Through shared memory, so that half a warp writes a row of the transpose.
  template <class Patch, class InverseOf>
  __device__ __forceinline__ void store(Job const& job, Patch const& patch, InverseOf inverse_of) {
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      int const column = own_strip() * kWidth + j;
      staged(column, own_band()) = to_fp8(Format::kE4m3, inverse_of(column), values_of(patch, j));
    }
    sync_block();
    int const column = patch.row + (own_strip() - own_band()) * kWidth;
    int const row = first_column(patch) + own_band();
    int const rows = column < job.columns ? job.rows - row : 0;
    uint8_t* place = job.data + row * job.pitch + column;
#pragma unroll
    for (int step = 0; step < kScaleBlock; step += kPatchesAcross) {
      store_if(step < rows, place, staged(step + own_band(), own_strip()));
      place += kPatchesAcross * job.pitch;
    }
  }

  uint2 staged_[kScaleBlock][kPatchesAcross];
  Magnitude largest_[kWarps][kScaleBlock];
  float sums_[kWarps][kScaleBlock];
  float inverses_[kScaleBlock];
};

// The same for a whole block.
template <class Element>
__device__ __forceinline__ bool is_wanted(BothWays const& both, Square<Element> const& patch) {
  return both.end == nullptr || patch.row / kScaleBlock * kScaleBlock < *both.end;
}

template <class Element>
__device__ __forceinline__ void store_with_segments(BothWays const& both,
                                                    Square<Element> const& patch,
                                                    Columns& columns) {
  columns.store_as_segments(both, patch);
  if (both.weights == nullptr) return store_segments(both.job, Format::kE4m3, patch.afresh());
  store_weighed_segments(both.job, patch.afresh(), [&](int) { return both.weights; });
}

// A kernel may call this once.
template <class Element>
__device__ __forceinline__ void store_with_block(BothWays const& both, Square<Element> const& patch,
                                                 Columns& columns) {
  float const scale = block_scale(both.transposed, patch);
  if (both.job.granularity == Granularity::kBlock) {
    store_block(both.job, Format::kE4m3, patch.afresh(), scale);
  } else {
    store_segments(both.job, Format::kE4m3, patch.afresh());
  }
  columns.store_as_block(both.transposed, patch.afresh(), scale);
}

template <class Element>
__global__ void __launch_bounds__(kTileThreads, sizeof(Element) == 2 ? 3 : 2)
    quantize_both_ways(__grid_constant__ BothWaysJob const job) {
  __shared__ Columns columns;
  BothWays const& out = job.out;
  Square<Element> patch(out.job, blockIdx.x);
  join_chain();
  if (!is_wanted(out, patch)) return;
  patch.load_whole(out.job, job.sources, job.source_rows);
  if (out.transposed.granularity == Granularity::kBlock) {
    store_with_block(out, patch, columns);
  } else {
    store_with_segments(out, patch, columns);
  }
}

inline Error launch_both_ways(BothWaysJob const& job, Queue queue) {
  auto* kernel = quantize_both_ways<float>;
  if (job.out.job.type == DataType::kFloat16) kernel = quantize_both_ways<__half>;
  if (job.out.job.type == DataType::kBFloat16) kernel = quantize_both_ways<__nv_bfloat16>;
  return launch_tiles<Square<float>>(kernel, job, job.out.job, queue);
}

using BothWaysStep = SimpleStep<BothWaysJob, launch_both_ways>;

}  // namespace fp8gemm::quantize
