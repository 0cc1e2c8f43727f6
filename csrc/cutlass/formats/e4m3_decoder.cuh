// Turns MXFP4 into e4m3, with each block's scale taken relative to the largest in its row. That is
// exact down to 2^-14 of the largest. Smaller blocks are rounded again.
#pragma once

#include <cuda_fp8.h>

#include "common/ptx.cuh"
#include "common/warp.cuh"

namespace fp8gemm {

// Times this power of two, FP4's largest value just fits e4m3.
constexpr int kE4m3Headroom = 6;

// The eight magnitudes of a block, a byte each.
class E4m3Decoder {
 public:
  E4m3Decoder() = default;

  // For a block whose exponent is so many steps below the largest.
  __device__ __forceinline__ explicit E4m3Decoder(int steps) {
    float const factor = __int_as_float((127 + kE4m3Headroom - steps) << 23);
    auto const pair = [=](float first, float second) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2({first * factor, second * factor}, __NV_SATFINITE, __NV_E4M3);
    };
    low_ = pair(0.0f, 0.5f) | pair(1.0f, 1.5f) << 16;
    high_ = pair(2.0f, 3.0f) | pair(4.0f, 6.0f) << 16;
  }

  // Where each lane has the decoder for as many steps as its index. The last ones give only zeros.
  __device__ __forceinline__ E4m3Decoder look_up(unsigned steps) const {
    unsigned const lane = min(steps, kWarpThreads - 1);
    E4m3Decoder found;
    found.low_ = __shfl_sync(~0u, low_, lane);
    found.high_ = __shfl_sync(~0u, high_, lane);
    return found;
  }

  // The first or the last four of a word's eight values.
  __device__ __forceinline__ uint32_t four(uint32_t word, int half) const {
    uint32_t const codes = word & 0x7777'7777;
    uint32_t const magnitudes = ptx::permute(low_, high_, half ? ptx::upper_half(codes) : codes);
    uint32_t const signs = __byte_perm(word << 4, word, half ? 0x7362 : 0x5140);
    return magnitudes | (signs & 0x8080'8080);
  }

 private:
  uint32_t low_, high_;
};

}  // namespace fp8gemm
