// The activations of MLPs. With a gate, each is a function of the gate's value times one of the up
// value.
#pragma once

#include "common/abi.h"

namespace fp8gemm::epilogue {

__device__ __forceinline__ float fast_tanh(float x) {
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(x));
  return tanh;
}

// x * sigmoid(2 * half_argument), in one special instruction where exp and a division take two.
// It is off by at most |x| / 4096.
__device__ __forceinline__ float times_sigmoid(float x, float half_argument) {
  return fmaf(0.5f * x, fast_tanh(half_argument), 0.5f * x);
}

// Unlike fminf and fmaxf, these keep NaN.
__device__ __forceinline__ float at_most(float x, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}
__device__ __forceinline__ float at_least(float x, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

// A function's value, and its derivative.
struct Sloped {
  float value, slope;
};

// x * sigmoid(2 * half_argument), where that argument changes with x at `rate`.
__device__ __forceinline__ Sloped sloped_times_sigmoid(float x, float half_argument, float rate) {
  float const sigmoid = times_sigmoid(1.0f, half_argument), value = x * sigmoid;
  return {value, fmaf(value * (1.0f - sigmoid), rate, sigmoid)};
}

struct PlainUp {
  __device__ static float of_up(float up) { return up; }
  __device__ static Sloped sloped_up(float up) { return {up, 1.0f}; }
};

// x * sigmoid(x * kThousandths / 1000).
template <int kThousandths>
struct Swish : PlainUp {
  static constexpr float kRate = kThousandths / 1000.0f;

  __device__ static float of_gate(float gate) { return times_sigmoid(gate, 0.5f * kRate * gate); }
  __device__ static Sloped sloped_gate(float gate) {
    return sloped_times_sigmoid(gate, 0.5f * kRate * gate, kRate);
  }
};
using Silu = Swish<1000>;
using QuickGelu = Swish<1702>;

struct Gelu : PlainUp {
  // A fit that is within 2.6e-5, in a third of erff's instructions. Past 7 it would turn back.
  __device__ static float of_gate(float gate) {
    float const square = fminf(gate * gate, 49.0f);
    float const rate = fmaf(fmaf(square, -3.522958e-4f, 3.701044e-2f), square, 0.7975026f);
    return times_sigmoid(gate, rate * gate);
  }
  __device__ static Sloped sloped_gate(float gate) {
    float const below = 0.5f + 0.5f * erff(gate * 0.7071067812f);
    return {gate * below, fmaf(gate, 0.3989422804f * __expf(-0.5f * gate * gate), below)};
  }
};

struct Relu : PlainUp {
  __device__ static float of_gate(float gate) { return at_least(gate, 0.0f); }
  __device__ static Sloped sloped_gate(float gate) { return {of_gate(gate), float(gate > 0.0f)}; }
};

struct Relu2 : PlainUp {
  __device__ static float of_gate(float gate) { return Relu::of_gate(gate) * Relu::of_gate(gate); }
  __device__ static Sloped sloped_gate(float gate) {
    return {of_gate(gate), 2.0f * Relu::of_gate(gate)};
  }
};

struct GeluTanh : PlainUp {
  static constexpr float kLinear = 0.7978845608f, kCubic = 0.044715f * kLinear;

  __device__ static float inner(float gate) { return fmaf(gate * gate, kCubic, kLinear) * gate; }
  __device__ static float of_gate(float gate) { return times_sigmoid(gate, inner(gate)); }
  __device__ static Sloped sloped_gate(float gate) {
    return sloped_times_sigmoid(gate, inner(gate), fmaf(gate * gate, 6 * kCubic, 2 * kLinear));
  }
};

struct Clamped {
  float limit, rate, offset;

  __device__ float of_gate(float gate) const {
    gate = at_most(gate, limit);
    return times_sigmoid(gate, 0.5f * rate * gate);
  }
  __device__ float of_up(float up) const { return at_least(at_most(up, limit), -limit) + offset; }
  __device__ Sloped sloped_gate(float gate) const {
    float const within = at_most(gate, limit);
    Sloped const free = sloped_times_sigmoid(within, 0.5f * rate * within, rate);
    return {free.value, gate > limit ? 0.0f : free.slope};
  }
  __device__ Sloped sloped_up(float up) const { return {of_up(up), float(fabsf(up) <= limit)}; }
};

// Like Clamped, but it limits the gate after SiLU.
struct CappedSilu : Clamped {
  __device__ float of_gate(float gate) const {
    return at_most(gate * times_sigmoid(1.0f, 0.5f * gate), limit);
  }
  __device__ Sloped sloped_gate(float gate) const {
    Sloped const free = Silu::sloped_gate(gate);
    return free.value > limit ? Sloped{limit, 0.0f} : free;
  }
};

// Bounds its factors with tanh. The up value's limit may be infinite.
struct Situ {
  float limit, up_limit;

  __device__ float of_gate(float gate) const {
    return times_sigmoid(within(gate, limit).value, 0.5f * gate);
  }
  __device__ float of_up(float up) const { return sloped_up(up).value; }
  __device__ Sloped sloped_gate(float gate) const {
    Sloped const bound = within(gate, limit);
    float const sigmoid = times_sigmoid(1.0f, 0.5f * gate), value = bound.value * sigmoid;
    return {value, fmaf(value, 1.0f - sigmoid, bound.slope * sigmoid)};
  }
  __device__ Sloped sloped_up(float up) const {
    Sloped const bound = within(up, up_limit);  // A branch for each value would spill.
    return {isinf(up_limit) ? up : bound.value, bound.slope};
  }

  __device__ static Sloped within(float x, float limit) {
    float const tanh = fast_tanh(x * __fdividef(1.0f, limit));
    return {limit * tanh, 1.0f - tanh * tanh};
  }
};

// Calls use with one of the structs above. The choice stays outside the caller's loop.
template <bool kMayBeGated = true, class Use>
__device__ __forceinline__ void with_activation(Activation const& activation, Use use) {
  auto const& [function, first, second, third] = activation;
  if (function == Function::kSilu) return use(Silu{});
  if (function == Function::kGeluTanh) return use(GeluTanh{});
  if (function == Function::kGelu) return use(Gelu{});
  if (function == Function::kQuickGelu) return use(QuickGelu{});
  if (function == Function::kRelu) return use(Relu{});
  if (function == Function::kRelu2) return use(Relu2{});
  if constexpr (kMayBeGated) {
    if (function == Function::kClamped) return use(Clamped{first, second, third});
    if (function == Function::kSitu) return use(Situ{first, second});
    if (function == Function::kCappedSilu) return use(CappedSilu{{first, 1.0f, 0.0f}});
  }
  __trap();
}

// Calls use(gated), where gated(gate, up) gives a value.
template <class Use>
__device__ __forceinline__ void with_gate(Activation const& activation, Use use) {
  with_activation(activation, [&](auto kind) {
    use([kind](float gate, float up) { return kind.of_gate(gate) * kind.of_up(up); });
  });
}

}  // namespace fp8gemm::epilogue
