// The dequantizing family: the persistent kernel's policy for microscaled operands.
//
// A stays packed until it is in registers, and B becomes bf16. The parts here call them weights and
// tokens, which they are unless both are large.
#pragma once

#include "gemm/persistent/dequantizing/microscale_loader.cuh"
#include "gemm/persistent/dequantizing/token_order.cuh"
#include "gemm/persistent/gemm.cuh"
#include "gemm/persistent/vector_loader.cuh"

#ifdef __CUDA_ARCH__
#include "gemm/persistent/dequantizing/conversion.cuh"
#include "gemm/persistent/dequantizing/mainloop.cuh"
#endif

namespace fp8gemm::persistent {

template <class T>
class DequantizingMainloop;
template <class T>
struct ToBf16;

template <class G>
struct Microscaled {
  static_assert(!G::kPingpong && G::kTileM <= 128 && G::kTileK <= 2 * kBlockK);
  static constexpr int kBitsA = cutlass::sizeof_bits<typename G::ElementA>::value;
  static constexpr int kRowBytesA = G::kTileK * kBitsA / 8, kRowBytesB = G::kTileK * 2;
  static constexpr bool kWeightsAreA = true;
  static constexpr int kScaleArrivals = 0;
  static constexpr bool kLanesReadScales = true, kLanesReadOperands = true;
  static constexpr float kShortfall = Decoder<typename G::ElementA, G::kMicroBlock>::kShortfall *
                                      Decoder<typename G::ElementB, G::kMicroBlock>::kShortfall;

  using StageScales = StageMicroscales<G>;
  template <class T>
  using Mainloop = DequantizingMainloop<T>;
  template <class T>
  using Conversion = ToBf16<T>;
  template <class T>
  using ScaleLoader = IdleWarp<T>;
  template <class T>
  using ChannelScales = GivenChannelScales<T>;
  template <class T>
  using WeightScales = MicroscaleSource<T>;
  template <class T>
  using Tokens =
      std::conditional_t<G::kLoaderWarpgroups == 2, ReorderedTokens<T>, PreparedTokens<T>>;
};

}  // namespace fp8gemm::persistent
