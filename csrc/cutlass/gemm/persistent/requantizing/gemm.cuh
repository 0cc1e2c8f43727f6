// The requantizing family: MXFP4 weights and bf16 tokens, both turned into e4m3 for the FP8 tensor
// cores. It is the dequantizing family's mainloop with another conversion.
#pragma once

#include "gemm/persistent/dequantizing/gemm.cuh"
#include "gemm/persistent/requantizing/channel_scales.cuh"

#ifdef __CUDA_ARCH__
#include "gemm/persistent/requantizing/conversion.cuh"
#endif

namespace fp8gemm::persistent {

template <class T>
class ToE4m3;

template <class G>
struct Requantized : Microscaled<G> {
  static_assert(G::kTransposed && G::kMicroBlock == kRunValues);
  static constexpr int kRowBytesB = G::kTileK;

  template <class T>
  using Conversion = ToE4m3<T>;
  template <class T>
  using ScaleLoader = TokenScaleLoader<T>;
  template <class T>
  using ChannelScales = LargestMicroscales<T>;
  template <class T>
  using Tokens = RoundedTokens<T>;
};

}  // namespace fp8gemm::persistent
