// What the grouped kernels of all architectures agree on.
#pragma once

#include "common/spec.h"

namespace fp8gemm {

// The smallest step of an offset along K.
constexpr int kGroupStepK = 16;

template <class T>
constexpr int kGroupStep = !T::kRaggedK      ? 1
                           : T::kBlockScaled ? kScaleBlock
                                             : kGroupStepK;

// A group's offset or count, clamped to the tensors so that no value can lead to an access outside
// them.
template <class T>
__device__ __forceinline__ int group_end(Gemm const& gemm, int group) {
  int const length = T::kRaggedM ? gemm.a.rows : T::kRaggedN ? gemm.b.rows : gemm.k;
  int const end = max(gemm.groups[group], 0);
  return end >= length ? length : end / kGroupStep<T> * kGroupStep<T>;
}

// Whether a group along K begins or ends between two steps. The host cannot know that, so its
// results are NaN.
template <class T>
__device__ __forceinline__ bool is_off_step(Gemm const& gemm, int group) {
  auto const is_rounded = [&](int which) {
    int const end = gemm.groups[which];
    return end > 0 && end < gemm.k && end % kGroupStep<T> != 0;
  };
  return T::kRaggedK && (is_rounded(group) || (group != 0 && is_rounded(group - 1)));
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
