// Turns eight neighbouring values into bf16, times their microscale. The products are exact.
//
// Values j and j + 4 come out as a pair, because packed FP4 has those 16 bits apart. The other
// operand is put in the same order, which leaves the sum along K as it is.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <cutlass/array.h>
#include <cutlass/numeric_types.h>

#include <type_traits>

#include "common/ptx.cuh"
#include "formats/scaling.cuh"

namespace fp8gemm {

constexpr int kWordValues = 8;
constexpr int kWordPairs = kWordValues / 2;
using Pairs = cutlass::Array<uint32_t, kWordPairs>;

// In a K block, each of a row's four threads decodes a run of 32 neighbouring values.
constexpr int kRuns = 4;
constexpr int kRunValues = kScaleBlock / kRuns;
constexpr int kRunWords = kRunValues / kWordValues;

template <int kBlock>
using RunScales = std::conditional_t<kBlock == kRunValues, uint8_t, uint16_t>;

// kBlock values share a scale, which is e4m3 for blocks of 16 and e8m0 for blocks of 32.
template <class Element, int kBlock>
class Decoder {
  static constexpr int kBits = cutlass::sizeof_bits<Element>::value;
  static constexpr bool kIsNvfp4 = kBits == 4 && kBlock == 16;

 public:
  static constexpr bool kHasScales = kBits != 16;
  static constexpr int kWordBytes = kWordValues * kBits / 8;
  using Word = cutlass::AlignedArray<uint32_t, (kWordBytes + 3) / 4>;

  // What results are short of. It lets one factor hold both the scale and FP4's exponent bias.
  static constexpr float kShortfall = kIsNvfp4 ? 0x1p8f : 1.0f;

  // `scales` are those of a run.
  CUTLASS_DEVICE explicit Decoder(uint32_t scales = 0) {
    if constexpr (kIsNvfp4) {
      __half2 const values = __nv_cvt_fp8x2_to_halfraw2(scales, __NV_E4M3);
      factors_ = __hmul2(__float22bfloat162_rn(__half22float2(values)),
                         __float2bfloat162_rn(kFp4Bias / kShortfall));
    } else {
      // The smallest scale is subnormal in bf16, and the largest has to be NaN, not infinity.
      __nv_bfloat162 const power = as_pair(max(scales * 0x80, 0x40u));
      factors_ = __hfma2(power, as_pair(0), power);
    }
  }

  // Pair `j` of a word, which is number `index` in its run.
  CUTLASS_DEVICE uint32_t pair(Word const& word, int j, int index = 0) const {
    if constexpr (kBits == 16) {
      return __byte_perm(word[j / 2], word[2 + j / 2], j % 2 ? 0x7632 : 0x5410);
    } else {
      return scaled(unscaled(word, j), index);
    }
  }

  // The same, in a whole run. A word of FP6 has no registers of its own.
  CUTLASS_DEVICE uint32_t pair_in_run(uint32_t const* run, int index, int j) const {
    if constexpr (kBits == 6) {
      return scaled(unscaled_fp6(run + index * kWordBytes / 4, index * kWordBytes % 4, j), index);
    } else {
      return pair(reinterpret_cast<Word const*>(run)[index], j, index);
    }
  }

  CUTLASS_DEVICE Pairs pairs(Word const& word) const {
    return {pair(word, 0), pair(word, 1), pair(word, 2), pair(word, 3)};
  }

 private:
  static constexpr float kFp4Bias = 0x1p126f;

  CUTLASS_DEVICE static __nv_bfloat162 as_pair(uint32_t bits) {
    return reinterpret_cast<__nv_bfloat162 const&>(bits);
  }

  CUTLASS_DEVICE uint32_t scaled(__nv_bfloat162 values, int index) const {
    bool const second_scale = index * kWordValues >= kBlock;
    values = __hmul2(values, second_scale ? __high2bfloat162(factors_) : __low2bfloat162(factors_));
    return reinterpret_cast<uint32_t const&>(values);
  }

  // As with FP4, a value's bits make a bf16 that is too small. Its word starts `skew` bytes into
  // the first of two registers, and a pair's values lie three bytes apart.
  CUTLASS_DEVICE static __nv_bfloat162 unscaled_fp6(uint32_t const* registers, int skew, int j) {
    constexpr bool kIsE2m3 = std::is_same_v<Element, cutlass::float_e2m3_t>;
    constexpr int kLowestBit = kIsE2m3 ? 4 : 5;  // Of the mantissa, in bf16.
    uint32_t const both = __byte_perm(registers[0], registers[1], 0x4310 + 0x1111 * (skew + j / 2));
    int const first_bit = 6 * j - 8 * (j / 2);
    auto const moved_to = [=](int bit) {
      return bit >= first_bit ? both << (bit - first_bit) : both >> (first_bit - bit);
    };
    uint32_t const spread = ptx::select_bits<0x8000'8000>(moved_to(10), moved_to(kLowestBit));
    __nv_bfloat162 const tiny = as_pair(spread & (0x8000'8000 | 0x001F'001F << kLowestBit));
    return __hmul2(tiny, __float2bfloat162_rn(kIsE2m3 ? kFp4Bias : kFp4Bias / 4));
  }

  CUTLASS_DEVICE static __nv_bfloat162 unscaled(Word const& word, int j) {
    if constexpr (kBits == 4) {
      // With its magnitude in bits 6 to 8 and its sign in bit 15, a value is a bf16 that is
      // kFp4Bias times too small, subnormals included. Two pairs are spread that far apart at once.
      uint32_t const signs = j < 2 ? word[0] << 8 : word[0];
      uint32_t const magnitudes = j < 2 ? word[0] << 2 : word[0] >> 6;
      uint32_t const spread = ptx::select_bits<0x8800'8800>(signs, magnitudes);
      __nv_bfloat162 const tiny = as_pair(spread << (j % 2 ? 0 : 4) & 0x81C0'81C0);
      return kIsNvfp4 ? tiny : __hmul2(tiny, __float2bfloat162_rn(kFp4Bias));
    } else {
      constexpr auto kFormat =
          std::is_same_v<Element, cutlass::float_e4m3_t> ? __NV_E4M3 : __NV_E5M2;
      uint32_t const four = __byte_perm(word[0], word[1], j / 2 ? 0x7362 : 0x5140);
      __half2 const halves = __nv_cvt_fp8x2_to_halfraw2(four >> j % 2 * 16, kFormat);
      return __float22bfloat162_rn(__half22float2(halves));
    }
  }

  __nv_bfloat162 factors_;
};

}  // namespace fp8gemm
