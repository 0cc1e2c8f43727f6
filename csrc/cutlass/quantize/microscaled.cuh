// The quantiser for MX and NVFP4. A tile is as high as an atom of scales, and writes its padding.
#pragma once

#include "formats/microscales.h"
#include "quantize/kernels.cuh"

namespace fp8gemm::quantize {

constexpr int kMantissaBits = 23, kExponentBias = 127;
constexpr Magnitude kInfinity = 0x7F80'0000;

// A block's scale as it is stored, and what its values are multiplied by.
struct Microscale {
  uint8_t bits;
  float inverse;
};

__device__ __forceinline__ int mantissa_bits(Format format) {
  return format == Format::kE2m1 ? 1 : format == Format::kE4m3 || format == Format::kE2m3 ? 3 : 2;
}

__device__ __forceinline__ Microscale mx_scale(Job const& job, Magnitude largest) {
  constexpr unsigned kOne = 1 << kMantissaBits;
  if (largest >= kInfinity) return {0xFF, NAN};
  unsigned const limit = __float_as_uint(job.largest_value);
  int exponent;
  if (job.rounding == Rounding::kRatioCeil) {
    unsigned const ratio = __float_as_uint(__uint_as_float(largest) / job.largest_value);
    exponent = ratio <= kOne / 2 ? 0 : (ratio + kOne - 1) / kOne;
  } else {
    unsigned const carry = job.rounding == Rounding::kCeil   ? kOne - 1
                           : job.rounding == Rounding::kEven ? kOne / 2 >> mantissa_bits(job.format)
                                                             : 0;
    exponent = max(int((largest + carry) / kOne - limit / kOne) + kExponentBias, 0);
  }
  return {uint8_t(exponent), __uint_as_float((2 * kExponentBias - exponent) * kOne)};
}

__device__ __forceinline__ Microscale nvfp4_scale(Job const& job, Magnitude largest) {
  if (largest >= kInfinity) return {0x7F, NAN};
  float const global = job.scaling.given_scale ? *job.scaling.given_scale : 1.0f;
  float const wanted = __uint_as_float(largest) / job.largest_value / global;
  __nv_fp8_e4m3 const scale(wanted < 0x1p-6f ? 0x1p-6f : wanted);  // It saturates.
  return {scale.__x, 1.0f / global / static_cast<float>(scale)};
}

// To FP4 or FP6. It rounds to nearest even, and saturates. Adding a number whose last bit is one
// step of the format does the rounding, and leaves the count of steps in the lowest bits.
template <int kBits>
__device__ __forceinline__ unsigned to_narrow(Job const& job, float value) {
  int const dropped = kMantissaBits - (kBits == 4 ? 1 : mantissa_bits(job.format));
  float const smallest_normal = kBits == 6 && job.format == Format::kE3m2 ? 0.25f : 1.0f;
  float const magnitude = fminf(fabsf(value), job.largest_value);
  unsigned const power = __float_as_uint(fmaxf(magnitude, smallest_normal)) & kInfinity;
  float const sum = magnitude + __uint_as_float(power + (dropped << kMantissaBits));
  unsigned const code =
      __float_as_uint(sum) + ((power - __float_as_uint(smallest_normal)) >> dropped);
  constexpr unsigned kSign = 1 << (kBits - 1);
  return (code & (kSign - 1)) | (__float_as_uint(value) >> (32 - kBits) & kSign);
}

// Eight values take as many bytes as each has bits. FP6's may not all fit in the pitch.
template <int kBits, class ValueAt>
__device__ __forceinline__ void store_narrow(Job const& job, int row, int column, float inverse,
                                             ValueAt value_at) {
  if (row >= job.rows || column >= job.columns) return;
  uint64_t word = 0;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    word |= uint64_t(to_narrow<kBits>(job, value_at(i) * inverse)) << kBits * i;
  }
  using Part = std::conditional_t<kBits == 4, uint32_t, uint16_t>;
  int64_t const first = column / kWidth * int64_t(kBits);
#pragma unroll
  for (int byte = 0; byte < kBits; byte += sizeof(Part)) {
    if (byte != 0 && first + byte >= job.pitch) break;
    *reinterpret_cast<Part*>(job.data + row * job.pitch + first + byte) = word >> 8 * byte;
  }
}

template <class Patch, int kBlock>
__global__ void __launch_bounds__(kTileThreads) quantize_micro(__grid_constant__ Job const job) {
  static_assert(Patch::kTileRows == kAtomRows);
  Patch patch(job, blockIdx.x);
  int const atoms = atoms_across(job.columns, kBlock), block = patch.column / kBlock;
  bool const stores_scale = patch.column % kBlock == 0 && block < atoms * kAtomColumns;
  join_chain();
  patch.load(job);
#pragma unroll
  for (int i = 0; i < Patch::kRows; ++i) {
    int const row = patch.row + i;
    Magnitude const largest = patch.template largest_in_row<kBlock>(i);
    Microscale const scale = kBlock == 16 ? nvfp4_scale(job, largest) : mx_scale(job, largest);
    if (kBlock == 16 || job.format == Format::kE2m1) {
      store_narrow<4>(job, row, patch.column, scale.inverse, patch.values_of(i));
    } else if (job.format > Format::kE2m1) {
      store_narrow<6>(job, row, patch.column, scale.inverse, patch.values_of(i));
    } else {
      patch.store_row(job, i, scale.inverse);
    }
    if (stores_scale) {
      bool const is_padding = row >= job.rows || patch.column >= job.columns;
      reinterpret_cast<uint8_t*>(job.scaling.scale)[microscale_offset(row, block, atoms)] =
          is_padding ? 0 : scale.bits;
    }
  }
}

}  // namespace fp8gemm::quantize
