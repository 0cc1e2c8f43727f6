// A channel's scale in a requantizing product, which is its largest microscale.
#pragma once

#include "formats/e4m3_decoder.cuh"
#include "gemm/persistent/dequantizing/microscale_loader.cuh"
#include "gemm/persistent/requantizing/preparation.cuh"
#include "gemm/persistent/vector_loader.cuh"

namespace fp8gemm::persistent {

template <class T>
class LargestMicroscales : public GivenChannelScales<T> {
 public:
  struct ForMainloop {
    uint8_t exponents[T::kResultsM];
  };

  CUTLASS_DEVICE LargestMicroscales(Gemm const& gemm, Tile const& tile, int set)
      : GivenChannelScales<T>(gemm, tile, set) {
    if (tile.m >= tile.m_end) return;
    int const row = first_scale_row(gemm, tile, set) + lane_index();
    uint8_t const* const own = Rounded(gemm, gemm.b.data).exponents +
                               int64_t(tile.batch) * RoundedTokens<T>::bands(gemm) * kAtomRows +
                               row;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) exponents_[i] = own[i * kWarpThreads];
  }

  template <class Store>
  CUTLASS_DEVICE void for_each(Store store) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      float const scale = ldexpf(this->values[i], int(exponents_[i]) - 127 - kE4m3Headroom);
      store(i * kWarpThreads + lane_index(), exponents_[i] == 0xFF ? NAN : scale);
    }
  }

  CUTLASS_DEVICE void publish(ForMainloop& target) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      target.exponents[i * kWarpThreads + lane_index()] = exponents_[i];
    }
  }

 private:
  static constexpr int kPerLane = GivenChannelScales<T>::kPerLane;

  uint32_t exponents_[kPerLane] = {};
};

}  // namespace fp8gemm::persistent
