// The loader: each warp copies its own steps with cp.async, so no warp ever waits for another.
#pragma once

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "common/warp.cuh"
#include "gemm/gemv/scheduler.cuh"
#include "gemm/gemv/traits.cuh"

namespace fp8gemm::gemv {

template <class T>
class Loader {
 public:
  using Stage = typename T::Stage;

  CUTLASS_DEVICE Loader(Gemm const& gemm, Tile const& tile, Stage* stages)
      : gemm_(gemm), tile_(tile), k_(gemm.k), lane_(lane_index()) {
    uint32_t const pitch = gemm.a.pitch / kVectorBytes;
#pragma unroll
    for (int i = 0; i < kWeightCopies; ++i) {
      unsigned const vector = i * kWarpThreads + lane_;
      row_vectors_[i] = kept(tile.row(vector / T::kRowVectors) * pitch);
    }
#pragma unroll
    for (int group = 0; group < T::kRowGroups; ++group) {
      int const row = tile.row(group * kMmaRows + lane_ % kMmaRows);
      scale_words_[group] = microscale_offset(row, 0, atoms()) / kAtomColumns;
    }
    auto address = [](void const* target) { return kept(ptx::shared_address(target)); };
    unsigned const token = lane_ / kStepWords;
    weight_target_ = address(reinterpret_cast<uint4*>(stages->weights) + lane_);
    scale_target_ = address(&stages->scales[0][0][0] + lane_);
    token_target_ = address(&stages->tokens[token][Stage::place_of(lane_ % kStepWords, token)]);
  }

  // Pulls the start of each row into L2. That reads no values, so it may happen while the
  // preceding kernel is still running.
  CUTLASS_DEVICE void prefetch(int runs) const {
    if (threadIdx.x >= tile_.places || runs == 0) return;
    using Prefetch = cute::SM90_BULK_COPY_G2S::PREFETCH;
    int const row = tile_.row(threadIdx.x);
    Prefetch::copy(bytes(gemm_.a) + row * gemm_.a.pitch, runs * T::kRunBytes);
    if (row % kAtomRows != 0) return;
    Prefetch::copy(microscales() + microscale_offset(row, 0, atoms()),
                   atoms_across(runs * kRunValues, T::kMicroBlock) * kAtomBytes);
  }

  // Every call makes one group of copies, which is empty past the last step. Filling in zeros
  // triples the instructions of a copy, so only the step in which K ends does it.
  CUTLASS_DEVICE void start(int step, int slot) const {
    if (step < k_ / kStepK) {
      copy<false>(step, slot * sizeof(Stage));
    } else if (step * kStepK < k_) {
      copy<true>(step, slot * sizeof(Stage));
    }
    cute::cp_async_fence();
  }

 private:
  static constexpr int kWeightCopies = T::kTileM * T::kRowVectors / kWarpThreads;

  // A lane's 16 bytes of each row.
  template <bool kRagged>
  struct Column {
    uint8_t const* start;
    int valid;

    CUTLASS_DEVICE Column(Operand const& operand, int vector, int row_bytes)
        : valid(min(max(row_bytes - vector * kVectorBytes, 0), kVectorBytes)) {
      start = bytes(operand) + (kRagged && valid == 0 ? 0u : vector * kVectorBytes);
    }

    CUTLASS_DEVICE void copy(uint32_t target, void const* source) const {
      kRagged ? ptx::copy_vector_async(target, source, valid)
              : ptx::copy_vector_async(target, source);
    }
  };

  CUTLASS_DEVICE static uint8_t const* bytes(Operand const& operand) {
    return static_cast<uint8_t const*>(operand.data);
  }

  CUTLASS_DEVICE uint8_t const* microscales() const {
    return static_cast<uint8_t const*>(gemm_.a.block_scale.data);
  }

  CUTLASS_DEVICE int atoms() const { return atoms_across(k_, T::kMicroBlock); }

  template <bool kRagged>
  CUTLASS_DEVICE void copy(int step, uint32_t stage) const {
    copy_weights<kRagged>(step, weight_target_ + stage);
    copy_scales<kRagged>(step, scale_target_ + stage);
    copy_tokens<kRagged>(step, token_target_ + stage);
  }

  template <bool kRagged>
  CUTLASS_DEVICE void copy_weights(int step, uint32_t target) const {
    int const row_bytes = k_ * T::WeightDecoder::kWordBytes / kWordValues;
#pragma unroll
    for (int i = 0; i < kWeightCopies; ++i) {
      unsigned const vector = (i * kWarpThreads % T::kRowVectors + lane_) % T::kRowVectors;
      Column<kRagged> const column(gemm_.a, step * T::kRowVectors + vector, row_bytes);
      column.copy(target + i * kWarpThreads * kVectorBytes,
                  ptx::plus_units<kVectorBytes>(column.start, row_vectors_[i]));
    }
  }

  template <bool kRagged>
  CUTLASS_DEVICE void copy_scales(int step, uint32_t target) const {
    int const atom = step * T::kStepAtoms + lane_ / kMmaRows;
    if ((T::kStepAtoms == 1 && lane_ >= kMmaRows) || (kRagged && atom >= atoms())) return;
    void const* const column = ptx::plus_units<kAtomBytes>(microscales(), atom);
#pragma unroll
    for (int group = 0; group < T::kRowGroups; ++group) {
      ptx::copy_word_async(target + group * sizeof(Stage::scales[0]),
                           ptx::plus_units<kAtomColumns>(column, scale_words_[group]));
    }
  }

  // Half a warp takes one token. Those that do not exist only affect sums that are never stored.
  template <bool kRagged>
  CUTLASS_DEVICE void copy_tokens(int step, uint32_t target) const {
    Column<kRagged> const column(gemm_.b, step * kStepWords + lane_ % kStepWords, 2 * k_);
    int const first = tile_.first_token + lane_ / kStepWords, left = int(gemm_.b.rows) - first;
    uint8_t const* source = column.start + first * gemm_.b.pitch;
#pragma unroll
    for (int i = 0; i < T::kTileN; i += 2, source += 2 * gemm_.b.pitch) {
      if (i < left) column.copy(target + i * sizeof(Stage::tokens[0]), source);
    }
  }

  Gemm const& gemm_;
  Tile const& tile_;
  uint32_t k_, lane_;
  uint32_t row_vectors_[kWeightCopies], scale_words_[T::kRowGroups];  // Where rows start.
  uint32_t weight_target_, scale_target_, token_target_;              // In the first stage.
};

}  // namespace fp8gemm::gemv
