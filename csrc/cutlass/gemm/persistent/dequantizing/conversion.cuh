// How the mainloop turns weights into bf16. An MMA step takes the same pair of two words.
#pragma once

#include "gemm/persistent/dequantizing/mma.cuh"

namespace fp8gemm::persistent {

template <class T>
struct ToBf16 {
  using Reader = Decoder<typename T::ElementA, T::kMicroBlock>;
#if __CUDA_ARCH__ == 900 && !defined(FP8GEMM_ON_HOPPER)
  using Mma = WarpgroupMma<T, cutlass::bfloat16_t>;
#else
  using Mma = WarpBf16Mma<T>;
#endif
  static constexpr int kSteps = kBf16Steps;  // In a K block.

  CUTLASS_DEVICE ToBf16(Control<T>&, uint32_t tile_phase, int row) {}

  // For a run in the first or second of a thread's rows.
  CUTLASS_DEVICE static Reader reader(int row, uint32_t scales) { return Reader(scales); }

  // One of a row's two registers for an MMA step.
  CUTLASS_DEVICE static uint32_t decode(Reader const& reader, uint32_t const* run, int step,
                                        int half) {
    return reader.pair_in_run(run, first_word_of(step) + half, pair_of(step));
  }
};

}  // namespace fp8gemm::persistent
