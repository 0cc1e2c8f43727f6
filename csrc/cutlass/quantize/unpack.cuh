// Quantised weights in the forms that no product reads them in as they are stored: transposed, and
// decoded to bf16.
#pragma once

#include "common/view.cuh"
#include "formats/decoder.cuh"
#include "formats/microscales.h"
#include "quantize/kernels.cuh"

namespace fp8gemm::quantize {

// The arguments, under the rules of common/abi.h.
struct Unpack {
  Operand weights;  // Any scales but microscales are in Operand::scale.
  alignas(8) int columns;
  alignas(8) int matrices;
  int32_t const* ends;  // If not null, a matrix whose group has no rows is left unwritten.
  Output out;
  // For decoding.
  alignas(8) Format format;
  int64_t micro_block;
  int64_t row_shift;  // A scale serves two to this power of rows.
};

__device__ __forceinline__ bool is_used(Unpack const& job, int matrix) {
  return job.ends == nullptr || job.ends[matrix] > (matrix == 0 ? 0 : job.ends[matrix - 1]);
}

__device__ __forceinline__ uint8_t const* row_in(Operand const& stack, int matrix, int row) {
  return static_cast<uint8_t const*>(stack.data) + matrix * stack.batch_stride + row * stack.pitch;
}

// The columns of four rows of four bytes.
__device__ __forceinline__ uint4 transposed(unsigned a, unsigned b, unsigned c, unsigned d) {
  unsigned const ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
  unsigned const cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
  return {__byte_perm(ab_low, cd_low, 0x5410), __byte_perm(ab_low, cd_low, 0x7632),
          __byte_perm(ab_high, cd_high, 0x5410), __byte_perm(ab_high, cd_high, 0x7632)};
}

__host__ __device__ inline int tiles_in(int length) {
  return (length + kScaleBlock - 1) / kScaleBlock;
}

// A thread turns 8 x 8 bytes in its registers, so both sizes are multiples of 8.
__global__ void __launch_bounds__(kTileThreads)
    transpose_codes(__grid_constant__ Unpack const job) {
  __shared__ uint2 staged[kScaleBlock][kPatchesAcross];
  int const rows = job.weights.rows, across = tiles_in(job.columns), down = tiles_in(rows);
  int const matrix = blockIdx.x / across / down;
  int const top = blockIdx.x / across % down * kScaleBlock,
            left = blockIdx.x % across * kScaleBlock;
  int const band = threadIdx.x / kPatchesAcross, strip = threadIdx.x % kPatchesAcross;
  join_chain();
  if (!is_used(job, matrix)) return;

  uint2 patch[kWidth] = {};
  if (top + band * kWidth < rows && left + strip * kWidth < job.columns) {
    uint8_t const* const first = row_in(job.weights, matrix, top + band * kWidth) + left;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      patch[i] = reinterpret_cast<uint2 const*>(first + i * job.weights.pitch)[strip];
    }
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    auto const word = [&](int i) { return half == 0 ? patch[i].x : patch[i].y; };
    uint4 const upper = transposed(word(0), word(1), word(2), word(3));
    uint4 const lower = transposed(word(4), word(5), word(6), word(7));
    auto* const columns = staged + strip * kWidth + 4 * half;
    int const place = band ^ strip;  // So that the strips of a warp share no bank.
    columns[0][place] = {upper.x, lower.x};
    columns[1][place] = {upper.y, lower.y};
    columns[2][place] = {upper.z, lower.z};
    columns[3][place] = {upper.w, lower.w};
  }
  sync_block();
  auto* const out = static_cast<uint8_t*>(job.out.data) + matrix * job.out.batch_stride + top;
#pragma unroll
  for (int step = 0; step < kScaleBlock; step += kPatchesAcross) {
    int const column = step + band;
    store_if(left + column < job.columns && top + strip * kWidth < rows,
             out + (left + column) * job.out.row_stride + strip * kWidth,
             staged[column][strip ^ column / kWidth]);
  }
}

inline Error launch_transpose(Unpack const& job, Queue queue) {
  int64_t const tiles = int64_t(tiles_in(job.weights.rows)) * tiles_in(job.columns);
  return queue.launch(transpose_codes, job, tiles * job.matrices, kTileThreads);
}

__host__ __device__ inline int64_t blocks_of_runs(Unpack const& job) {
  return (job.weights.rows * (job.columns / kRunValues) + kTileThreads - 1) / kTileThreads;
}

// A thread decodes a run, so rows have whole ones. The values go out through shared memory, so
// that a warp writes neighbouring vectors.
template <class Element, int kBlock>
__global__ void __launch_bounds__(kTileThreads) decode_weights(__grid_constant__ Unpack const job) {
  using Reader = Decoder<Element, kBlock>;
  constexpr int kRunBytes = kRunWords * Reader::kWordBytes;
  constexpr unsigned kOneInE8m0 = 127;
  __shared__ uint4 staged[kRunWords][kTileThreads + 2];
  Operand const& weights = job.weights;
  unsigned const blocks = blocks_of_runs(job), across = job.columns / kRunValues;
  unsigned const matrix = blockIdx.x / blocks, first = blockIdx.x % blocks * kTileThreads;
  unsigned const row = (first + threadIdx.x) / across, run = (first + threadIdx.x) % across;
  join_chain();
  if (!is_used(job, matrix)) return;

  if (row < weights.rows) {
    alignas(16) uint2 packed[kRunBytes / sizeof(uint2)];
    auto const* const source = row_in(weights, matrix, row) + run * kRunBytes;
#pragma unroll
    for (int i = 0; i < kRunBytes / sizeof(uint2); ++i) {
      packed[i] = reinterpret_cast<uint2 const*>(source)[i];
    }
    unsigned scales = kOneInE8m0;
    if (auto const* const atoms = static_cast<uint8_t const*>(weights.block_scale.data)) {
      scales = *reinterpret_cast<RunScales<kBlock> const*>(
          atoms + matrix * weights.block_scale.batch_stride +
          microscale_offset(row, run * kRunValues / kBlock, atoms_across(job.columns, kBlock)));
    }
    float factor[1];
    gather(weights.scale, 1.0f, factor, [&](int) {
      return matrix * weights.scale.batch_stride +
             (row >> job.row_shift) * weights.scale.row_stride +
             run / kRuns * weights.scale.column_stride;
    });
    Reader const reader(scales);
#pragma unroll
    for (int word = 0; word < kRunWords; ++word) {
      Vector<__nv_bfloat16> values;
#pragma unroll
      for (int j = 0; j < kWordPairs; ++j) {
        uint32_t const bits = reader.pair_in_run(reinterpret_cast<uint32_t*>(packed), word, j);
        float2 const pair = __bfloat1622float2(reinterpret_cast<__nv_bfloat162 const&>(bits));
        auto* const places = reinterpret_cast<__nv_bfloat16*>(values.words) + j;
        places[0] = pair.x * Reader::kShortfall * factor[0];
        places[kWordPairs] = pair.y * Reader::kShortfall * factor[0];
      }
      staged[word][threadIdx.x] = values.words[0];
    }
  }
  sync_block();
  // The result is contiguous, so a block's runs lie together in it.
  auto* const out = static_cast<__nv_bfloat16*>(job.out.data) + matrix * job.out.batch_stride;
#pragma unroll
  for (int step = 0; step < kRunWords; ++step) {
    unsigned const vector = step * kTileThreads + threadIdx.x;
    if (first + vector / kRunWords < weights.rows * across) {
      reinterpret_cast<uint4*>(out)[int64_t(first) * kRunWords + vector] =
          staged[vector % kRunWords][vector / kRunWords];
    }
  }
}

inline auto decoding_kernel(Unpack const& job) {
  switch (job.format) {
    case Format::kE4m3:
      return decode_weights<cutlass::float_e4m3_t, 32>;
    case Format::kE5m2:
      return decode_weights<cutlass::float_e5m2_t, 32>;
    case Format::kE2m3:
      return decode_weights<cutlass::float_e2m3_t, 32>;
    case Format::kE3m2:
      return decode_weights<cutlass::float_e3m2_t, 32>;
    case Format::kE2m1:
      break;
  }
  return job.micro_block == 16 ? decode_weights<cutlass::float_e2m1_t, 16>
                               : decode_weights<cutlass::float_e2m1_t, 32>;
}

inline Error launch_decode(Unpack const& job, Queue queue) {
  if (blocks_of_runs(job) > INT_MAX / kTileThreads) return "the matrix is too large to decode";
  return queue.launch(decoding_kernel(job), job, blocks_of_runs(job) * job.matrices, kTileThreads);
}

using TransposeStep = SimpleStep<Unpack, launch_transpose>;
using DecodeStep = SimpleStep<Unpack, launch_decode>;

}  // namespace fp8gemm::quantize
