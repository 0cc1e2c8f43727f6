// The persistent family: the policies for FP8 operands with FP32 scales.
#pragma once

#include "gemm/persistent/fp8/block_scales.cuh"
#include "gemm/persistent/fp8/token_gather.cuh"
#include "gemm/persistent/gemm.cuh"
#include "gemm/persistent/policy.cuh"
#include "gemm/persistent/vector_loader.cuh"

#ifdef __CUDA_ARCH__
#include "gemm/persistent/fp8/mainloop.cuh"
#endif

namespace fp8gemm::persistent {

template <class T, int kScratchFragments>
class Fp8Mainloop;

template <class G>
struct Fp8Policy {
  static_assert(G::kTileK == kBlockK);
  static constexpr int kRowBytesA = kBlockK, kRowBytesB = kBlockK;
  static constexpr bool kWeightsAreA = G::kTransposed;
  static constexpr bool kLanesReadOperands = false;
  static constexpr float kShortfall = 1.0f;

  template <class T>
  using Mainloop = Fp8Mainloop<T, G::kScratchFragments>;
  template <class T>
  using ChannelScales = GivenChannelScales<T>;
  template <class T>
  using WeightScales = NoWeightScales<T>;
  template <class T>
  using Tokens = PlainTokens<T>;
};

// Scales that are the same all along K, which are the epilogue's business.
template <class G>
struct VectorScaled : Fp8Policy<G> {
  static constexpr int kScaleArrivals = 0;
  static constexpr bool kLanesReadScales = false;

  struct StageScales {};
  template <class T>
  using ScaleLoader = TokenScaleLoader<T>;
  template <class T>
  using Promotion = PlainPromotion<T>;
};

template <class G>
struct BlockScaled : Fp8Policy<G> {
  static constexpr int kScaleArrivals = kWarpThreads;
  static constexpr bool kLanesReadScales = true;

  using StageScales = BlockScales<G>;
  template <class T>
  using ScaleLoader = BlockScaleLoader<T>;
  template <class T>
  using Gather = TokenGather<T>;
  template <class T>
  using Promotion = ScalingPromotion<T>;
};

}  // namespace fp8gemm::persistent
