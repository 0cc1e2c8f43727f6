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

// A place among a group's tiles, along the axis whose length differs from group to group and along
// the other.
struct PlaceInGroup {
  int ragged, even;
};

// A band of the ragged axis sweeps along the even one. This one starts at `first` of `count`.
__device__ __forceinline__ PlaceInGroup place_in_band(int index, int first, int count, int width) {
  unsigned const own_width = min(width, count - first);
  int const even = index / own_width;
  return {int(first + index - even * own_width), even};
}

}  // namespace fp8gemm
