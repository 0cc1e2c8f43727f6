// Eight neighbouring values: how they are loaded, measured, scaled and stored.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "common/barrier.cuh"
#include "common/warp.cuh"
#include "formats/scaling.cuh"
#include "quantize/abi.h"

namespace fp8gemm::quantize {

constexpr int kWidth = 8;

// The bits of an absolute value. They order as the values do, and NaN is the largest, so it spreads
// to the scale.
using Magnitude = unsigned;

template <class Element>
struct alignas(16) Vector {
  // Kept packed: that halves the registers of 16-bit types, and so doubles the loads in flight.
  uint4 words[kWidth * sizeof(Element) / sizeof(uint4)];

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (std::is_same_v<Element, __nv_bfloat16>) {  // One instruction instead of two.
      unsigned const pair = reinterpret_cast<unsigned const*>(words)[i / 2];
      return __uint_as_float(i % 2 ? pair & 0xFFFF0000 : pair << 16);
    } else {
      return static_cast<float>(reinterpret_cast<Element const*>(words)[i]);
    }
  }

  // Value by value, by magnitude. The signs that result mean nothing.
  __device__ __forceinline__ void keep_larger(Vector const& other) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      reinterpret_cast<unsigned*>(words)[i] = larger(pack(i), other.pack(i));
    }
  }

  __device__ __forceinline__ Magnitude largest() const {
    unsigned found = pack(0);
#pragma unroll
    for (int i = 1; i < kPacks; ++i) found = larger(found, pack(i));
    Vector const last{{{found}}};
    return __float_as_uint(larger_magnitude(fabsf(last[0]), last[1]));
  }

 private:
  static constexpr int kPacks = sizeof(words) / sizeof(unsigned);

  __device__ __forceinline__ unsigned pack(int i) const {
    return reinterpret_cast<unsigned const*>(words)[i];
  }

  __device__ __forceinline__ static unsigned larger(unsigned a, unsigned b) {
    if constexpr (std::is_same_v<Element, __nv_bfloat16>) {
      asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else if constexpr (std::is_same_v<Element, __half>) {
      asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
      a = __float_as_uint(larger_magnitude(fabsf(__uint_as_float(a)), __uint_as_float(b)));
    }
    return a;
  }
};

// Fills vectors that start `step` elements apart. Vector i has count_of(i) values, and then zeros.
template <class Element, int kCount, class CountOf>
__device__ __forceinline__ void load(Vector<Element> (&vectors)[kCount], Element const* first,
                                     int64_t stride, int64_t step, CountOf count_of) {
  bool whole =
      stride == 1 && (reinterpret_cast<uintptr_t>(first) | step * sizeof(Element)) % 16 == 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    vectors[i] = {};
    whole &= count_of(i) <= 0 || count_of(i) >= kWidth;
  }
  // One test for all, so that all the loads are in flight together.
  if (whole) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (count_of(i) > 0) vectors[i] = *reinterpret_cast<Vector<Element> const*>(first + i * step);
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      if (j < count_of(i)) {
        reinterpret_cast<Element*>(vectors[i].words)[j] = first[i * step + j * stride];
      }
    }
  }
}

// `value_at(i)` gives the i-th of eight values.
template <class ValueAt>
__device__ __forceinline__ Magnitude largest_of(ValueAt value_at) {
  float largest = 0.0f;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) largest = larger_magnitude(largest, value_at(i));
  return __float_as_uint(largest);
}

// To a power of two. NaN stays.
__device__ __forceinline__ float rounded_up(float scale) {
  constexpr unsigned kMantissa = (1 << 23) - 1;
  return isnan(scale) ? scale : __uint_as_float((__float_as_uint(scale) + kMantissa) & ~kMantissa);
}

__device__ __forceinline__ float scale_for(Job const& job, Magnitude largest) {
  float const scale = counted_amax(job.scaling, __uint_as_float(largest)) *
                      (job.format == Format::kE5m2 ? 1.0f / 57344 : 1.0f / 448);
  return job.rounding == Rounding::kRatioCeil ? rounded_up(scale) : scale;
}

// Rounds to nearest even, and saturates.
template <class ValueAt>
__device__ __forceinline__ uint2 to_fp8(Format format, float inverse, ValueAt value_at) {
  auto const convert = [&](__nv_fp8_interpretation_t kind) -> uint2 {
    auto const pair = [&](int i) -> unsigned {
      float2 const scaled{value_at(i) * inverse, value_at(i + 1) * inverse};
      return __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, kind);
    };
    return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
  };
  return format == Format::kE5m2 ? convert(__NV_E5M2) : convert(__NV_E4M3);
}

// With a plain `if`, the compiler branches around each row's conversions as well.
__device__ __forceinline__ void store_if(bool wanted, uint8_t* place, uint2 bits) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.u32 [%1], {%2, %3}; }" ::"r"(
                   int(wanted)),
               "l"(place), "r"(bits.x), "r"(bits.y)
               : "memory");
}

// The pitch leaves room for all eight.
template <class ValueAt>
__device__ __forceinline__ void store(Job const& job, int row, int column, float inverse,
                                      ValueAt value_at) {
  if (row >= job.rows || column >= job.columns) return;
  *reinterpret_cast<uint2*>(job.data + row * job.pitch + column) =
      to_fp8(job.format, inverse, value_at);
}

// The largest magnitude among the threads that share threadIdx.y. Those are whole warps, and if
// they are several, the whole block. A kernel may call this once.
__device__ __forceinline__ Magnitude largest_along_x(Magnitude own) {
  __shared__ Magnitude by_warp[kWarpThreads];
  own = __reduce_max_sync(~0u, own);
  if (blockDim.x == kWarpThreads) return own;
  unsigned const lane = lane_index();
  if (lane == 0) by_warp[threadIdx.x / kWarpThreads] = own;
  sync_block();
  return __reduce_max_sync(~0u, lane < blockDim.x / kWarpThreads ? by_warp[lane] : 0);
}

}  // namespace fp8gemm::quantize
