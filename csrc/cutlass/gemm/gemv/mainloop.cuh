// The mainloop: a warp takes every kWarps-th step along K, for all of the tile's rows.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "gemm/gemv/loader.cuh"

namespace fp8gemm::gemv {

// A thread's share of a stage. Holding it lets the stage be refilled while it is multiplied.
template <class T>
class Step {
 public:
  // Scales that lie more than `k_left` into the step may hold anything.
  CUTLASS_DEVICE Step(typename T::Stage const& stage, unsigned lane, unsigned k_left) {
    using Scales = RunScales<T::kMicroBlock>;
    unsigned const row = lane / kRuns, run = lane % kRuns;
    unsigned const column = run * sizeof(Scales);
    int const scale_bits = 8 * max(int(cutlass::ceil_div(k_left, T::kMicroBlock) - column), 0);
#pragma unroll
    for (int i = 0; i < 2 * T::kRowGroups; ++i) {
      weights_[i] = stage.weights[i][lane];
      auto const* const scales = reinterpret_cast<Scales const*>(
          &stage.scales[i / 2][column / kAtomColumns][i % 2 * 8 + row]);
      decoders_[i] = typename T::WeightDecoder(
          ptx::low_bits(scales[column % kAtomColumns / sizeof(Scales)], scale_bits));
    }
#pragma unroll
    for (int group = 0; group < T::kTokenGroups; ++group) {
#pragma unroll
      for (int word = 0; word < kRunWords; ++word) {
        reinterpret_cast<uint4&>(tokens_[group][word]) =
            stage.tokens[group * kMmaTokens + row][stage.place_of(run * kRunWords + word, row)];
      }
    }
  }

  // Any order along K will do, as long as weights and tokens share it.
  CUTLASS_DEVICE void add_to(typename T::Accumulators& sums) const {
#pragma unroll
    for (int pair = 0; pair < kRunWords * kWordPairs; pair += 2) {
#pragma unroll
      for (int rows = 0; rows < T::kRowGroups; ++rows) {
        uint32_t const a[] = {weight(2 * rows, pair), weight(2 * rows + 1, pair),
                              weight(2 * rows, pair + 1), weight(2 * rows + 1, pair + 1)};
#pragma unroll
        for (int group = 0; group < T::kTokenGroups; ++group) {
          float* const c = sums[rows][group];
          cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3],
                                                    token(group, pair), token(group, pair + 1),
                                                    c[0], c[1], c[2], c[3]);
        }
      }
    }
  }

 private:
  CUTLASS_DEVICE uint32_t weight(int row, int pair) const {
    return decoders_[row].pair_in_run(weights_[row].data(), pair / kWordPairs, pair % kWordPairs);
  }

  CUTLASS_DEVICE uint32_t token(int group, int pair) const {
    return typename T::TokenDecoder().pair(tokens_[group][pair / kWordPairs], pair % kWordPairs);
  }

  typename T::Run weights_[2 * T::kRowGroups];
  typename T::WeightDecoder decoders_[2 * T::kRowGroups];
  typename T::TokenDecoder::Word tokens_[T::kTokenGroups][kRunWords];
};

template <class T>
class Mainloop {
 public:
  CUTLASS_DEVICE Mainloop(Loader<T> const& loader, typename T::Stage const* stages, int warp)
      : loader_(loader), stages_(stages), warp_(warp) {}

  CUTLASS_DEVICE void fill_stages() const {
#pragma unroll 1
    for (int slot = 0; slot < T::kStages; ++slot) loader_.start(warp_ + slot * kWarps, slot);
  }

  CUTLASS_DEVICE void run(int k, typename T::Accumulators& sums) const {
    int const lane = kept(lane_index());
#pragma unroll 1
    for (int step = warp_, slot = 0; step * kStepK < k; step += kWarps) {
      ptx::wait_for_copies<T::kStages - 1>();
      __syncwarp();
      Step<T> const held(stages_[slot], lane, k - step * kStepK);
      __syncwarp();
      loader_.start(step + T::kStages * kWarps, slot);
      held.add_to(sums);
      if (++slot == T::kStages) slot = 0;
    }
  }

 private:
  Loader<T> const& loader_;
  typename T::Stage const* stages_;
  int warp_;
};

}  // namespace fp8gemm::gemv
