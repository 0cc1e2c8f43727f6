// What the grouped kernels of all architectures agree on.
#pragma once

#include "common/spec.h"

namespace fp8gemm {

// The smallest step of an offset along K.
constexpr int kGroupStepK = 16;

// A group's offset or count, clamped to the tensors so that no value can lead to an access outside
// them.
template <class T>
__device__ __forceinline__ int group_end(Gemm const& gemm, int group) {
  constexpr int kUnit = !T::kRaggedK ? 1 : T::kBlockScaled ? kScaleBlock : kGroupStepK;
  int const length = T::kRaggedM ? gemm.a.rows : T::kRaggedN ? gemm.b.rows : gemm.k;
  int const end = max(gemm.groups[group], 0);
  return end >= length ? length : end / kUnit * kUnit;
}

}  // namespace fp8gemm
