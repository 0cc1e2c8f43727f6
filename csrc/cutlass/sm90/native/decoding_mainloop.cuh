// The mainloop for microscaled weights. They are decoded to bf16 in registers, so memory only ever
// holds them packed. Tensor cores sum bf16 in FP32, which leaves nothing to promote.
#pragma once

#include "sm90/native/decoding_mma.cuh"

namespace fp8gemm::sm90::native {

// Where a thread's first run and its first scale lie in every stage.
template <class T>
struct RunPlace {
  int weights, scales;

  CUTLASS_DEVICE explicit RunPlace(int warp) {
    unsigned const row = T::warp_row(warp, 0) + lane_index() / kRuns, run = lane_index() % kRuns;
    weights = kept(swizzled<T::kRowBytesA>(row * T::kRowBytesA + run * T::kRowBytesA / kRuns));
    scales = kept(
        microscale_offset<int>(row, run * kRunValues / T::kMicroBlock, StageScales<T>::kAcross));
  }

  // The shuffle keeps the compiler from deriving a value anew for every stage.
  CUTLASS_DEVICE static int kept(int value) { return __shfl_sync(~0u, value, lane_index()); }
};

// A thread's runs in one slab of one stage. They belong to two rows, 8 apart.
template <class T>
class PackedWeights {
 public:
  // Only a run's first `length` values exist. The scales past them may hold anything.
  CUTLASS_DEVICE PackedWeights(Shared<T> shared, int slot, RunPlace<T> place, int slab,
                               int length) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int const row = slab * kSlabRows + 8 * i;
#pragma unroll
      for (int byte = 0; byte < sizeof(words_[i]); byte += sizeof(uint4)) {
        reinterpret_cast<uint4*>(words_[i])[byte / sizeof(uint4)] = *reinterpret_cast<uint4 const*>(
            shared.stage(slot).a + (place.weights ^ byte) + row * T::kRowBytesA);
      }
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        uint32_t const scale =
            shared.scales(slot).atoms[place.scales + microscale_offset<int>(row, block, 0)];
        readers_[i][block] = Reader(block * T::kMicroBlock < length ? scale : 0);
      }
    }
  }

  CUTLASS_DEVICE void decode(DecodedHalf& decoded, int half) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Pairs const pairs = readers_[i % 2][half % kBlocks](words_[i % 2][2 * half + i / 2]);
#pragma unroll
      for (int j = 0; j < kWordPairs; ++j) decoded[j][i] = pairs[j];
    }
  }

 private:
  using Reader = Decoder<typename T::ElementA, T::kMicroBlock>;
  static constexpr int kBlocks = kRunValues / T::kMicroBlock;

  alignas(16) typename Reader::Word words_[2][kRunWords];
  Reader readers_[2][kBlocks];
};

template <class T>
class DecodingMainloop {
 public:
  // `warp` counts within the team.
  CUTLASS_DEVICE DecodingMainloop(Params const& params, Shared<T> shared, int warp)
      : shared_(shared),
        stages_(params, shared.control()),
        mma_(shared.stage(0)),
        place_(warp),
        length_(params.gemm.k - first_block(params, Seat::mine().split) * kBlockK -
                lane_index() % kRuns * kRunValues) {}

  // One half is decoded while the tensor cores multiply the one before.
  template <class Callback>
  CUTLASS_DEVICE void run(int blocks, typename T::Accumulators& sums, Callback all_started) {
    clear(sums);
    int previous = 0;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      int const slot = stages_.acquire();
#pragma unroll
      for (int slab = 0; slab < T::kSlabs; ++slab) {
        PackedWeights<T> const weights(shared_, slot, place_, slab, length_ - block * kBlockK);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          DecodedHalf decoded;
          weights.decode(decoded, half);
          mma_.start(sums[slab], decoded, slot, half);
          mma_.template wait<1>();
          if (slab == 0 && half == 0 && block != 0) stages_.release(previous);
        }
      }
      previous = slot;
    }
    all_started();
    mma_.template wait<0>();
    pin(sums);
    stages_.release(previous);
  }

 private:
  Shared<T> shared_;
  StageReader<T> stages_;
  DecodingMma<T> mma_;
  RunPlace<T> place_;
  int length_;  // From this thread's first value to the end of K.
};

}  // namespace fp8gemm::sm90::native
