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

// Calls use(ids) with the routing's, as unsigned numbers.
template <class Use>
__device__ __forceinline__ auto with_ids(Routing const& routing, Use use) {
  return routing.ids_are_wide ? use(static_cast<uint64_t const*>(routing.ids))
                              : use(static_cast<uint32_t const*>(routing.ids));
}

// The expert of a pair, or -1 if it is not here.
__device__ __forceinline__ int expert_of(Routing const& routing, int pair) {
  uint64_t const id = with_ids(routing, [=](auto const* ids) -> uint64_t { return ids[pair]; });
  return id < unsigned(routing.experts) ? int(id) : -1;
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

// Rounds and stores the first `count` of eight values.
template <class Element, class Values>
__device__ __forceinline__ void store_wide(Element* out, Values const& values, int count) {
  quantize::Vector<Element> result;
  auto* const rounded = reinterpret_cast<Element*>(result.words);
#pragma unroll
  for (int i = 0; i < quantize::kWidth; ++i) rounded[i] = static_cast<Element>(values[i]);
  if (count >= quantize::kWidth && reinterpret_cast<uintptr_t>(out) % sizeof(uint4) == 0) {
    *reinterpret_cast<quantize::Vector<Element>*>(out) = result;
    return;
  }
#pragma unroll
  for (int i = 0; i < quantize::kWidth; ++i) {
    if (i < count) out[i] = rounded[i];
  }
}

// A strip of tokens that are quantised already.
template <>
struct Strip<__nv_fp8_e4m3> {
  uint4 codes;
  float scale;

  __device__ __forceinline__ float operator[](int i) const {
    return float(reinterpret_cast<__nv_fp8_e4m3 const*>(&codes)[i]) * scale;
  }
};

// A strip of the layer's input, from a batch that is `stride` elements after the one before.
template <class Element>
__device__ __forceinline__ Strip<Element> load_input(Input const& x, int row, int column, int count,
                                                     int batch = 0, int64_t stride = 0) {
  Strip<Element> strip{};
  Tokens values = x.values;
  values.data = static_cast<Element*>(values.data) + batch * stride;
  if constexpr (sizeof(Element) > 1) {
    strip.load(values, row, column, count);
  } else if (count > 0) {
    auto const* const first =
        static_cast<uint8_t const*>(values.data) + row * values.pitch + column;
    if (count >= kStripWidth) strip.codes = *reinterpret_cast<uint4 const*>(first);
#pragma unroll
    for (int i = 0; count < kStripWidth && i < kStripWidth; ++i) {
      if (i < count) reinterpret_cast<uint32_t*>(&strip.codes)[i / 4] |= first[i] << i % 4 * 8;
    }
    strip.scale = static_cast<float const*>(
        x.scale.data)[batch * x.scale.batch_stride + row * x.scale.row_stride +
                      column / kScaleBlock * x.scale.column_stride];
  }
  return strip;
}

// Calls use(Element{}, quantizes) for an input and the rows that it becomes. The second is a type
// that stands for a bool.
template <class Use>
Error with_forms(Input const& x, Rows const& out, Use use) {
  auto const with_rows = [&](auto element) {
    return out.scaling.scale != nullptr ? use(element, std::true_type{})
                                        : use(element, std::false_type{});
  };
  return x.scale.data != nullptr ? with_rows(__nv_fp8_e4m3{})
                                 : with_element(x.values.type, with_rows);
}

// A strip in the form that a product reads. The whole warp has to make one together.
template <bool kQuantized>
class Packed {
 public:
  template <class Values>
  __device__ __forceinline__ Packed(Rows const& rows, Values const& values) {
    auto half = [&](int first) { return [&, first](int i) { return values[first + i]; }; };
    if constexpr (kQuantized && std::is_same_v<Values, Strip<__nv_fp8_e4m3>>) {
      words_[0] = values.codes, scale_ = values.scale;
    } else if constexpr (kQuantized) {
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
