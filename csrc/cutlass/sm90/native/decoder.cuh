// Turns eight neighbouring values into bf16, times their microscale. The products are exact.
//
// Values j and j + 4 come out as a pair, because packed FP4 has those 16 bits apart. The other
// operand is put in the same order, which leaves the sum along K as it is: see token_order.cuh.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <cutlass/array.h>
#include <cutlass/numeric_types.h>

#include <type_traits>

namespace fp8gemm::sm90::native {

constexpr int kWordValues = 8;
constexpr int kWordPairs = kWordValues / 2;
using Pairs = cutlass::Array<uint32_t, kWordPairs>;

// kBlock values share a scale, which is e4m3 for blocks of 16 and e8m0 for blocks of 32.
template <class Element, int kBlock>
class Decoder {
  static constexpr int kBits = cutlass::sizeof_bits<Element>::value;
  static constexpr bool kIsNvfp4 = kBits == 4 && kBlock == 16;

 public:
  static constexpr int kWordBytes = kWordValues * kBits / 8;
  using Word = cutlass::AlignedArray<uint32_t, kWordBytes / 4>;

  // What results are short of. It lets one factor hold both the scale and FP4's exponent bias.
  static constexpr float kShortfall = kIsNvfp4 ? 0x1p8f : 1.0f;

  CUTLASS_DEVICE explicit Decoder(uint32_t scale = 0) {
    if constexpr (kIsNvfp4) {
      float const value = __half2float(__nv_cvt_fp8_to_halfraw(scale, __NV_E4M3));
      factor_ = __float2bfloat162_rn(value * (kFp4Bias / kShortfall));
    } else {
      // The smallest scale is subnormal in bf16, and the largest has to be NaN, not infinity.
      __nv_bfloat162 const power = as_pair(max(scale * 0x0080'0080, 0x0040'0040u));
      factor_ = __hfma2(power, as_pair(0), power);
    }
  }

  CUTLASS_DEVICE Pairs operator()(Word const& word) const {
    Pairs pairs;
#pragma unroll
    for (int j = 0; j < kWordPairs; ++j) {
      if constexpr (kBits == 16) {
        pairs[j] = __byte_perm(word[j / 2], word[2 + j / 2], j % 2 ? 0x7632 : 0x5410);
      } else {
        __nv_bfloat162 const scaled = __hmul2(unscaled(word, j), factor_);
        pairs[j] = reinterpret_cast<uint32_t const&>(scaled);
      }
    }
    return pairs;
  }

 private:
  static constexpr float kFp4Bias = 0x1p126f;

  CUTLASS_DEVICE static __nv_bfloat162 as_pair(uint32_t bits) {
    return reinterpret_cast<__nv_bfloat162 const&>(bits);
  }

  CUTLASS_DEVICE static __nv_bfloat162 unscaled(Word const& word, int j) {
    if constexpr (kBits == 4) {
      // One multiplication copies each value to bits 6 and 12, for its magnitude and for its sign.
      // That makes a bf16 which is kFp4Bias times too small, subnormals included.
      int const shift = j % 2 * 4;
      uint32_t const two = word[0] >> j / 2 * 8 & 0x000F'000F << shift;
      __nv_bfloat162 const tiny = as_pair(two * (0x1040 >> shift) & 0x81C0'81C0);
      return kIsNvfp4 ? tiny : __hmul2(tiny, __float2bfloat162_rn(kFp4Bias));
    } else {
      constexpr auto kFormat =
          std::is_same_v<Element, cutlass::float_e4m3_t> ? __NV_E4M3 : __NV_E5M2;
      uint32_t const four = __byte_perm(word[0], word[1], j / 2 ? 0x7362 : 0x5140);
      __half2 const halves = __nv_cvt_fp8x2_to_halfraw2(four >> j % 2 * 16, kFormat);
      return __float22bfloat162_rn(__half22float2(halves));
    }
  }

  __nv_bfloat162 factor_;
};

}  // namespace fp8gemm::sm90::native
