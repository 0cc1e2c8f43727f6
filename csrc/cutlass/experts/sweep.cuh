// How a warp multiplies 16 rows of weights by one token, with both straight from global memory.
//
// A *chunk* is 64 bytes of each row, and a *sweep* is eight chunks, all in flight together. The MMA
// has eight columns and there is only one token, so column c gets the token's values for chunk c.
// Each lane then converts the token just once, and each chunk's sums stay apart for their scales.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "experts/strip.cuh"
#include "formats/decoder.cuh"
#include "formats/microscales.h"

namespace fp8gemm::experts {

constexpr int kSweepRows = 16, kSweepChunks = 8, kChunkLanes = 4;

// One that starts past the end of its row adds nothing, whatever its expert.
struct Chunk {
  int expert;
  unsigned column;
  int token;     // Its row among the tokens.
  float weight;  // Of its sum. It has to be finite even then.
};

// A coding turns a lane's 16 bytes of a row, and its values of the token, into pairs for the MMA.
struct E4m3Coding {
  static constexpr int kLaneValues = 16, kMicroBlock = 0;
  static constexpr int kMostWarps = 12;
  static constexpr float kShortfall = 1.0f;
  using Mma = cute::SM80_16x8x16_F32F16F16F32_TN;

  __device__ explicit E4m3Coding(uint32_t microscales) {}

  __device__ __forceinline__ uint32_t pair(uint32_t const* words, int i) const {
    __half2_raw const halves = __nv_cvt_fp8x2_to_halfraw2(words[i / 2] >> i % 2 * 16, __NV_E4M3);
    return reinterpret_cast<uint32_t const&>(halves);
  }

  // A power of two brings a chunk of the token into fp16's range. Returns what undoes it.
  template <class Element>
  __device__ __forceinline__ static float convert(Strip<Element> const (&strips)[1],
                                                  uint32_t (&pairs)[8]) {
    constexpr int kHeadroom = 14;
    Strip<Element> const& strip = strips[0];
    quantize::Magnitude largest = max(strip.halves[0].largest(), strip.halves[1].largest());
    largest = max(largest, __shfl_xor_sync(~0u, largest, 1));
    largest = max(largest, __shfl_xor_sync(~0u, largest, 2));
    int const exponent = max(int(largest >> 23 & 0xFF) - kHeadroom, 1);
    float const inverse = __int_as_float((254 - exponent) << 23);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      reinterpret_cast<__half2&>(pairs[i]) =
          __floats2half2_rn(strip[2 * i] * inverse, strip[2 * i + 1] * inverse);
    }
    return __int_as_float(exponent << 23);
  }
};

template <int kBlock>
struct Fp4Coding {
  using Reader = Decoder<cutlass::float_e2m1_t, kBlock>;
  static constexpr int kLaneValues = kRunValues, kMicroBlock = kBlock;
  static constexpr int kMostWarps = 8;
  static constexpr float kShortfall = Reader::kShortfall;
  using Mma = cute::SM80_16x8x16_F32BF16BF16F32_TN;

  Reader reader;

  __device__ explicit Fp4Coding(uint32_t microscales) : reader(microscales) {}

  __device__ __forceinline__ uint32_t pair(uint32_t const* words, int i) const {
    return reader.pair_in_run(words, i / kWordPairs, i % kWordPairs);
  }

  template <class Element>
  __device__ __forceinline__ static float convert(Strip<Element> const (&strips)[2],
                                                  uint32_t (&pairs)[16]) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      auto const& word = strips[i / 8].halves[i / kWordPairs % 2];
      reinterpret_cast<__nv_bfloat162&>(pairs[i]) =
          __floats2bfloat162_rn(word[i % kWordPairs], word[i % kWordPairs + kWordPairs]);
    }
    return 1.0f;
  }
};

// `chunk_at(c)` gives the sweep's chunks. All lanes call it together, though not with the same c.
template <class Coding>
class Sweep {
 public:
  static constexpr int kChunkValues = kChunkLanes * Coding::kLaneValues;

  // `rows` are this lane's two, and are `depth` values long.
  template <class ChunkAt>
  __device__ __forceinline__ Sweep(Weights const& weights, int const (&rows)[2], int depth,
                                   ChunkAt chunk_at) {
    Operand const& matrices = weights.matrices;
    unsigned const lane = lane_column();
    uint8_t const *values[2], *microscales[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      values[i] =
          static_cast<uint8_t const*>(matrices.data) + rows[i] * matrices.pitch + lane / kPerByte;
      microscales[i] = static_cast<uint8_t const*>(matrices.block_scale.data) +
                       microscale_offset(rows[i], lane / kBlock, atoms_across(depth, kBlock));
    }
#pragma unroll
    for (int c = 0; c < kSweepChunks; ++c) {
      Chunk const chunk = chunk_at(c);
      bool const exists = chunk.column + lane < depth;
      int64_t const to_values = chunk.expert * matrices.batch_stride + chunk.column / kPerByte;
      int64_t const to_microscales = chunk.expert * matrices.block_scale.batch_stride +
                                     chunk.column / (kBlock * kAtomColumns) * kAtomBytes;
#pragma unroll
      for (int i = 0; i < 2; ++i) words_[c][i] = ptx::stream_if(exists, values[i] + to_values);
      if constexpr (Coding::kMicroBlock != 0) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          microscales_[c][i] =
              ptx::load_if<RunScales<kBlock>>(exists, microscales[i] + to_microscales);
        }
      }
    }
    View const& view = matrices.scale;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      Chunk const chunk = chunk_at(first_summed() + j);
      int const offset = chunk.expert * int(view.batch_stride) +
                         chunk.column / kScaleBlock * int(view.column_stride);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        int const place = offset + (rows[i] >> int(weights.row_shift)) * int(view.row_stride);
        bool const exists = view.data != nullptr && chunk.column < depth;
        scales_[2 * i + j] = __uint_as_float(ptx::load_if<uint32_t>(
            exists, static_cast<float const*>(view.data) + place, __float_as_uint(1.0f)));
      }
    }
    of_token_ = chunk_at(lane_index() / kChunkLanes);
  }

  // Adds the sweep's part of this lane's rows, of which its neighbours have the other parts.
  template <class Element>
  __device__ __forceinline__ void add_to(float (&sums)[2], Tokens const& tokens) const {
    uint32_t pairs[kPairs];
    float const factor =
        Coding::kShortfall * of_token_.weight * load_token<Element>(pairs, tokens, of_token_);
    float found[4];
#pragma unroll
    for (int c = 0; c < kSweepChunks; ++c) {
      Coding const upper(microscales_[c][0]), lower(microscales_[c][1]);
      auto const* const words = reinterpret_cast<uint32_t const*>(words_[c]);
      float d[4] = {};
#pragma unroll
      for (int i = 0; i < kPairs; i += 2) {
        Coding::Mma::fma(d[0], d[1], d[2], d[3], upper.pair(words, i), lower.pair(words + 4, i),
                         upper.pair(words, i + 1), lower.pair(words + 4, i + 1), pairs[i],
                         pairs[i + 1], d[0], d[1], d[2], d[3]);
      }
      if (c < 2 || first_summed() == c - c % 2)
        found[c % 2] = d[c % 2], found[2 + c % 2] = d[2 + c % 2];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float const value =
          found[i] * __shfl_sync(~0u, factor, (first_summed() + i % 2) * kChunkLanes);
      sums[i / 2] += value * scales_[i];
    }
  }

 private:
  static constexpr int kPairs = Coding::kLaneValues / 2,
                       kPerByte = Coding::kLaneValues / sizeof(uint4);
  static constexpr int kBlock = std::max(Coding::kMicroBlock, 1);

  // This lane gets the sums of that chunk and the next.
  __device__ __forceinline__ static int first_summed() { return lane_index() % kChunkLanes * 2; }
  __device__ __forceinline__ static int lane_column() {
    return lane_index() % kChunkLanes * Coding::kLaneValues;
  }

  template <class Element>
  __device__ __forceinline__ static float load_token(uint32_t (&pairs)[kPairs],
                                                     Tokens const& tokens, Chunk chunk) {
    Strip<Element> strips[Coding::kLaneValues / kStripWidth] = {};
    int const column = chunk.column + lane_column();
    auto const* const first = reinterpret_cast<Strip<Element> const*>(
        static_cast<Element const*>(tokens.data) + chunk.token * tokens.pitch + column);
#pragma unroll
    for (int i = 0; i < Coding::kLaneValues / kStripWidth; ++i) {
      if (column < tokens.columns) strips[i] = first[i];
    }
    return Coding::convert(strips, pairs);
  }

  uint4 words_[kSweepChunks][2];
  uint32_t microscales_[kSweepChunks][2] = {};
  float scales_[4];  // In the order of the MMA's sums.
  Chunk of_token_;
};

}  // namespace fp8gemm::experts
