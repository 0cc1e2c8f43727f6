// Sixteen neighbouring values of a row, which is what a thread moves at a time. Eight lanes hold
// the strips of one 1 x 128 scale.
#pragma once

#include "experts/abi.h"
#include "quantize/vector.cuh"

namespace fp8gemm::experts {

constexpr int kStripWidth = 2 * quantize::kWidth;
constexpr int kSegmentStrips = kScaleBlock / kStripWidth;

// Rows are padded to whole segments, so that no segment straddles two warps.
__host__ __device__ constexpr int strips_across(int columns) {
  return (columns + kScaleBlock - 1) / kScaleBlock * kSegmentStrips;
}

// Calls use(Element{}) for the C++ type of wide tokens.
template <class Use>
Error with_element(DataType type, Use use) {
  if (type == DataType::kFloat32) return use(float{});
  return type == DataType::kFloat16 ? use(__half{}) : use(__nv_bfloat16{});
}

// The expert of a pair, or -1 if it is not here.
__device__ __forceinline__ int expert_of(Routing const& routing, int pair) {
  int64_t const id = routing.ids_are_wide ? static_cast<int64_t const*>(routing.ids)[pair]
                                          : static_cast<int32_t const*>(routing.ids)[pair];
  return id >= 0 && id < routing.experts ? int(id) : -1;
}

template <class Element>
struct Strip {
  quantize::Vector<Element> halves[2];

  // It has `count` values, and then zeros.
  __device__ __forceinline__ void load(Tokens const& tokens, int row, int column, int count) {
    auto const* const first =
        static_cast<Element const*>(tokens.data) + row * tokens.pitch + column;
    quantize::load(halves, first, 1, quantize::kWidth,
                   [=](int i) { return count - i * quantize::kWidth; });
  }

  __device__ __forceinline__ float operator[](int i) const {
    return halves[i / quantize::kWidth][i % quantize::kWidth];
  }
};

// A strip in the form that a product reads. The whole warp has to make one together.
template <bool kQuantized>
class Packed {
 public:
  template <class Values>
  __device__ __forceinline__ Packed(Rows const& rows, Values const& values) {
    auto half = [&](int first) { return [&, first](int i) { return values[first + i]; }; };
    if constexpr (kQuantized) {
      quantize::Magnitude largest =
          max(quantize::largest_of(half(0)), quantize::largest_of(half(quantize::kWidth)));
#pragma unroll
      for (int distance = 1; distance < kSegmentStrips; distance *= 2) {
        largest = max(largest, __shfl_xor_sync(~0u, largest, distance));
      }
      scale_ = e4m3_scale(rows.scaling, __uint_as_float(largest));
      if (rows.rounds_up) scale_ = quantize::rounded_up(scale_);
      uint2 const low = quantize::to_fp8(quantize::Format::kE4m3, 1.0f / scale_, half(0));
      uint2 const high =
          quantize::to_fp8(quantize::Format::kE4m3, 1.0f / scale_, half(quantize::kWidth));
      words_[0] = {low.x, low.y, high.x, high.y};
    } else {
#pragma unroll
      for (int i = 0; i < kStripWidth; i += 2) {
        reinterpret_cast<__nv_bfloat162*>(words_)[i / 2] =
            __floats2bfloat162_rn(values[i], values[i + 1]);
      }
    }
  }

  __device__ __forceinline__ void store(Rows const& rows, int row, int column) const {
    uint4* const target =
        static_cast<uint4*>(rows.data) + (row * rows.pitch + column) / kStripWidth * kWords;
#pragma unroll
    for (int i = 0; i < kWords; ++i) target[i] = words_[i];
    if (kQuantized && column % kScaleBlock == 0) {
      rows.scaling.scale[column / kScaleBlock * rows.scaling.scale_pitch + row] = scale_;
    }
  }

  __device__ __forceinline__ Packed times(float factor) const {
    Packed other = *this;
    if constexpr (kQuantized) {
      other.scale_ *= factor;
    } else {
      auto* const pairs = reinterpret_cast<__nv_bfloat162*>(other.words_);
#pragma unroll
      for (int i = 0; i < kStripWidth / 2; ++i) {
        float2 const pair = __bfloat1622float2(pairs[i]);
        pairs[i] = __floats2bfloat162_rn(pair.x * factor, pair.y * factor);
      }
    }
    return other;
  }

 private:
  static constexpr int kWords = kQuantized ? 1 : 2;

  uint4 words_[kWords];
  float scale_;
};

}  // namespace fp8gemm::experts
