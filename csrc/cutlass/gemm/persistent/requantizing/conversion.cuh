// How the mainloop turns MXFP4 into e4m3. An MMA step takes one word of each of a row's four runs.
#pragma once

#include "gemm/persistent/dequantizing/mma.cuh"
#include "gemm/persistent/requantizing/preparation.cuh"

namespace fp8gemm::persistent {

template <class T>
class ToE4m3 {
 public:
  using Reader = E4m3Decoder;
  using Mma = WarpgroupMma<T, cutlass::float_e4m3_t>;
  static constexpr int kSteps = kRunWords;

  // `row` is the first of this thread's two, within the tile.
  CUTLASS_DEVICE ToE4m3(Gemm const& gemm, Tile const& tile, int row) : by_lane_(lane_index()) {
    auto const* const channels =
        static_cast<Channel const*>(gemm.a.scale.data) + tile.batch * gemm.a.rows;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      largest_[i] = channels[min(tile.m + row + 8 * i, tile.m_end - 1)].largest_exponent;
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
