// What happens to sums between the mainloop and the store. An epilogue is a chain of these
// operations, which fp8gemm/_core/epilogue.py puts together, and which every family runs.
//
// An operation has the maths, and a family has the data. It hands over its thread's values as a
// "site", whose methods call a function on each of them together with the inputs that it asks for:
//
//   with_token_scale(f)   f(value, scale)
//   with_channel(f)       f(value, scale, bias), the scale times common_factor
//   with_addend(f)        f(value, element of Gemm::addend)
//   with_up(f)            f(value, the second weights' value in the same place)
//   for_each(f)           f(value)
//   by_segment(f)         multiplies by f(largest magnitude of 128 channels, where its scale goes)
//
// A site needs only the methods that its family's chains use.
#pragma once

#include <type_traits>

#include "epilogue/activation.cuh"
#include "formats/scaling.cuh"

namespace fp8gemm::epilogue {

// Operations on vectors come first, so that a kernel can free their buffer early.
enum class Phase { kVectors, kValues };

// It comes before the channel's on either axis, so transposition does not change a single bit.
struct ScaleByToken {
  static constexpr Phase kPhase = Phase::kVectors;

  template <class Site>
  __device__ __forceinline__ static void apply(Gemm const&, Site& site) {
    site.with_token_scale([](float& value, float scale) { value *= scale; });
  }
};

struct ScaleAndBiasByChannel {
  static constexpr Phase kPhase = Phase::kVectors;

  template <class Site>
  __device__ __forceinline__ static void apply(Gemm const&, Site& site) {
    site.with_channel(
        [](float& value, float scale, float bias) { value = fmaf(value, scale, bias); });
  }
};

// The addend is read only if beta asks for it, so it may hold NaN otherwise.
struct AddMatrix {
  static constexpr Phase kPhase = Phase::kValues;

  template <class Site>
  __device__ __forceinline__ static void apply(Gemm const& gemm, Site& site) {
    if (__builtin_expect(gemm.beta != 0.0f, false)) {
      site.with_addend([&](float& value, float addend) { value = fmaf(gemm.beta, addend, value); });
    }
  }
};

struct ScaleResult {
  static constexpr Phase kPhase = Phase::kValues;

  template <class Site>
  __device__ __forceinline__ static void apply(Gemm const& gemm, Site& site) {
    float const scale = gemm.result_scale != nullptr ? *gemm.result_scale : 1.0f;
    site.for_each([&](float& value) { value *= scale; });
  }
};

struct ApplyGate {
  static constexpr Phase kPhase = Phase::kValues;

  template <class Site>
  __device__ __forceinline__ static void apply(Gemm const& gemm, Site& site) {
    with_gate(gemm.gate.activation, [&](auto gated) {
      site.with_up([&](float& value, float up) { value = gated(value, up); });
    });
  }
};

struct Activate {
  static constexpr Phase kPhase = Phase::kValues;

  template <class Site>
  __device__ __forceinline__ static void apply(Gemm const& gemm, Site& site) {
    with_activation</*kMayBeGated=*/false>(gemm.gate.activation, [&](auto kind) {
      site.for_each([kind](float& value) { value = kind.of_gate(value); });
    });
  }
};

// To e4m3 with 1 x 128 scales, as the next product reads them.
struct Quantize {
  static constexpr Phase kPhase = Phase::kValues;

  template <class Site>
  __device__ __forceinline__ static void apply(Gemm const& gemm, Site& site) {
    site.by_segment([&](float largest, float* stored_scale) {
      float const scale = e4m3_scale(gemm.scaling, largest);
      if (stored_scale != nullptr) *stored_scale = scale;
      return 1.0f / scale;
    });
  }
};

template <class... Operations>
struct Chain {
  template <class Operation>
  static constexpr bool kHas = (std::is_same_v<Operation, Operations> || ...);

  template <Phase kPhase, class Site>
  __device__ __forceinline__ static void run(Gemm const& gemm, Site&& site) {
    (run_if<Operations::kPhase == kPhase, Operations>(gemm, site), ...);
  }

  template <class Site>
  __device__ __forceinline__ static void run_all(Gemm const& gemm, Site&& site) {
    (Operations::apply(gemm, site), ...);
  }

 private:
  template <bool kRuns, class Operation, class Site>
  __device__ __forceinline__ static void run_if(Gemm const& gemm, Site& site) {
    if constexpr (kRuns) Operation::apply(gemm, site);
  }
};

// What every channel's scale is multiplied by, in our own kernels. It has the one FP32 scale that
// microscaled tokens may have.
template <class T>
__device__ __forceinline__ float common_factor(Gemm const& gemm) {
  auto const* const tokens = static_cast<float const*>(T::tokens(gemm).scale.data);
  bool const has_one = T::kMicroscaled && !T::kTokenScaled && tokens != nullptr;
  return has_one ? gemm.alpha * *tokens : gemm.alpha;
}

}  // namespace fp8gemm::epilogue
