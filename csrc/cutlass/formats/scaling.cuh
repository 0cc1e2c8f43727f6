// From the largest magnitude of some values to their FP32 scale.
#pragma once

#include "common/abi.h"

namespace fp8gemm {

// The depth along K of a scale block.
constexpr int kScaleBlock = 128;

// It keeps the scale of an all-zero block, and its inverse, finite.
constexpr float kSmallestAmax = 1e-12f;

// NaN wins, so that it spreads to the scale.
__device__ __forceinline__ float larger_magnitude(float largest, float value) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(value)));
  return largest;
}

__device__ __forceinline__ float counted_amax(Scaling const& scaling, float largest) {
  return isnan(largest) ? largest : fminf(fmaxf(largest, kSmallestAmax), scaling.largest_amax);
}

__device__ __forceinline__ float e4m3_scale(Scaling const& scaling, float largest) {
  return scaling.given_scale != nullptr ? *scaling.given_scale
                                        : counted_amax(scaling, largest) * (1.0f / 448);
}

}  // namespace fp8gemm
