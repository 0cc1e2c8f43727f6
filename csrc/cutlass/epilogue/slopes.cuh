// The derivatives of the gates in activation.cuh.
#pragma once

#include "epilogue/activation.cuh"

namespace fp8gemm::epilogue {

// A function's value, and its derivative.
struct Sloped {
  float value, slope;
};

// x * sigmoid(2 * half_argument), where that argument changes with x at `rate`.
__device__ __forceinline__ Sloped sloped_times_sigmoid(float x, float half_argument, float rate) {
  float const sigmoid = times_sigmoid(1.0f, half_argument), value = x * sigmoid;
  return {value, fmaf(value * (1.0f - sigmoid), rate, sigmoid)};
}

// Calls use(of_gate, of_up). Each gives one of a value's two factors.
template <class Use>
__device__ __forceinline__ void with_slopes(Activation activation, Use use) {
  auto const plain = [](float up) { return Sloped{up, 1.0f}; };
  if (activation == Activation::kSilu) {
    use([](float gate) { return sloped_times_sigmoid(gate, 0.5f * gate, 1.0f); }, plain);
  } else if (activation == Activation::kGeluTanh) {
    auto const of_gate = [](float gate) {
      constexpr float kLinear = 0.7978845608f, kCubic = 0.044715f * kLinear;
      return sloped_times_sigmoid(gate, fmaf(gate * gate, kCubic, kLinear) * gate,
                                  fmaf(gate * gate, 6 * kCubic, 2 * kLinear));
    };
    use(of_gate, plain);
  } else if (activation == Activation::kSwigluOai) {
    constexpr float kLimit = 7.0f, kSlope = 1.702f;
    auto const of_gate = [](float gate) {
      float const held = at_most(gate, kLimit);
      Sloped const free = sloped_times_sigmoid(held, 0.5f * kSlope * held, kSlope);
      return Sloped{free.value, gate > kLimit ? 0.0f : free.slope};
    };
    use(of_gate, [](float up) {
      return Sloped{at_least(at_most(up, kLimit), -kLimit) + 1.0f, float(fabsf(up) <= kLimit)};
    });
  } else {
    auto const of_gate = [](float gate) {
      float const below = 0.5f * (1.0f + erff(gate * 0.7071067812f));
      return Sloped{gate * below, fmaf(gate, 0.3989422804f * __expf(-0.5f * gate * gate), below)};
    };
    use(of_gate, plain);
  }
}

}  // namespace fp8gemm::epilogue
