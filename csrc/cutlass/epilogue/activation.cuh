// The gates of a gated MLP.
#pragma once

#include "common/abi.h"

namespace fp8gemm::epilogue {

// x * sigmoid(2 * half_argument), in one special instruction where exp and a division take two.
// It is off by at most |x| / 4096.
__device__ __forceinline__ float times_sigmoid(float x, float half_argument) {
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(half_argument));
  return fmaf(0.5f * x, tanh, 0.5f * x);
}

// Unlike fminf and fmaxf, these keep NaN.
__device__ __forceinline__ float at_most(float x, float limit) { return x > limit ? limit : x; }
__device__ __forceinline__ float at_least(float x, float limit) { return x < limit ? limit : x; }

// Calls use(gated), where gated(gate, up) gives a value. The choice stays outside the caller's
// loop.
template <class Use>
__device__ __forceinline__ void with_gate(Activation activation, Use use) {
  if (activation == Activation::kSilu) {
    use([](float gate, float up) { return times_sigmoid(gate, 0.5f * gate) * up; });
  } else if (activation == Activation::kGeluTanh) {
    use([](float gate, float up) {
      constexpr float kRootOfTwoOverPi = 0.7978845608f;
      float const slope = fmaf(gate * gate, 0.044715f * kRootOfTwoOverPi, kRootOfTwoOverPi);
      return times_sigmoid(gate, slope * gate) * up;
    });
  } else if (activation == Activation::kSwigluOai) {
    use([](float gate, float up) {
      constexpr float kLimit = 7.0f, kSlope = 1.702f;
      gate = at_most(gate, kLimit);
      return times_sigmoid(gate, 0.5f * kSlope * gate) *
             (at_least(at_most(up, kLimit), -kLimit) + 1.0f);
    });
  } else {
    use([](float gate, float up) {
      return 0.5f * gate * (1.0f + erff(gate * 0.7071067812f)) * up;
    });
  }
}

}  // namespace fp8gemm::epilogue
