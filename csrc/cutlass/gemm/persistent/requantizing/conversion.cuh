// How the mainloop turns MXFP4 into e4m3. An MMA step takes one word of each of a row's four runs.
#pragma once

#include "formats/e4m3_decoder.cuh"
#include "gemm/persistent/dequantizing/mma.cuh"

namespace fp8gemm::persistent {

template <class T>
class ToE4m3 {
 public:
  using Reader = E4m3Decoder;
  using Mma = WarpgroupMma<T, cutlass::float_e4m3_t>;
  static constexpr int kSteps = kRunWords;

  // `row` is the first of this thread's two, within the tile.
  CUTLASS_DEVICE ToE4m3(Control<T>& control, uint32_t tile_phase, int row)
      : by_lane_(lane_index()) {
    control.vectors_full[0].wait(tile_phase);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int const set = i % T::kSetsA;
      largest_[i] = control.vectors[0].for_mainloop[set].exponents[row + 8 * (i - set)];
    }
  }

  CUTLASS_DEVICE Reader reader(int row, uint32_t exponent) const {
    return by_lane_.look_up(largest_[row] - exponent);
  }

  CUTLASS_DEVICE static uint32_t decode(Reader const& reader, uint32_t const* run, int step,
                                        int half) {
    return reader.four(run[step % kSteps], half);
  }

 private:
  Reader by_lane_;
  uint32_t largest_[2];
};

}  // namespace fp8gemm::persistent
