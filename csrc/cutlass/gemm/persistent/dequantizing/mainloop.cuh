// The mainloop for microscaled weights. The policy's Conversion decodes them in registers, so
// memory only ever holds them packed. The sums stay in the tensor cores, which for bf16 is FP32.
#pragma once

#include "gemm/persistent/dequantizing/microscale_loader.cuh"
#include "gemm/persistent/dequantizing/mma.cuh"

namespace fp8gemm::persistent {

// Where a thread's first run and its first scale lie in every stage of a tile.
template <class T>
struct RunPlace {
  static constexpr int kRunBytes = kRunValues * T::kBitsA / 8;
  static constexpr int kBoxWidth = box_width(T::kRowBytesA);

  static constexpr int kRowStep = T::kSetsA > 1 ? T::kResultsM : 8;  // To its second row.

  int weights, scales[T::kSetsA];
  int scale_bits;  // From that scale to the end of K. What follows may hold anything.

  // `run` counts along a stage.
  CUTLASS_DEVICE RunPlace(Gemm const& gemm, Tile const& tile, unsigned row, unsigned run) {
    unsigned const byte = run * kRunBytes, column = run * kRunValues / T::kMicroBlock;
    weights = kept(byte / kBoxWidth * T::kTileM * kBoxWidth +
                   swizzled<kBoxWidth>(row * kBoxWidth + byte % kBoxWidth));
#pragma unroll
    for (int set = 0; set < T::kSetsA; ++set) {
      unsigned const first = unsigned(first_scale_row(gemm, tile, set)) % kAtomRows;
      scales[set] = kept(
          microscale_offset<int>(set * kAtomRows + first + row, column, T::StageScales::kAcross));
    }
    scale_bits = 8 * (divide_up<int>(gemm.k - tile.k_begin * T::kTileK, T::kMicroBlock) - column);
  }
};

// A thread's runs in one K block. They belong to two rows.
template <class T>
class PackedWeights {
 public:
  using Conversion = typename T::template Conversion<T>;

  CUTLASS_DEVICE PackedWeights(Shared<T> shared, int slot, RunPlace<T> place,
                               Conversion const& conversion, int block) {
    using Part = std::conditional_t<kRunBytes % sizeof(uint4) == 0, uint4, uint2>;
    constexpr int kBoxWidth = RunPlace<T>::kBoxWidth;
    int const column = block * kBlockK / T::kMicroBlock;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int const row = RunPlace<T>::kRowStep * i, set = i % T::kSetsA;
#pragma unroll
      for (int part = 0; part < kRunBytes / sizeof(Part); ++part) {
        int const byte = block * kRuns * kRunBytes + part * sizeof(Part), along = byte % kBoxWidth;
        int const offset =
            (kBoxWidth == kFp6BoxBytes ? place.weights + along : place.weights ^ along) +
            (byte / kBoxWidth * T::kTileM + row) * kBoxWidth;
        reinterpret_cast<Part*>(runs_[i])[part] =
            *reinterpret_cast<Part const*>(shared.stage(slot).a + offset);
      }
      auto const scales = *reinterpret_cast<RunScales<T::kMicroBlock> const*>(
          shared.scales(slot).atoms + place.scales[set] +
          microscale_offset<int>(8 * (i - set), column, 0));
      readers_[i] =
          conversion.reader(i, ptx::low_bits(scales, max(place.scale_bits - 8 * column, 0)));
    }
  }

  CUTLASS_DEVICE void decode(DecodedStep& decoded, int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      decoded[i] = Conversion::decode(readers_[i % 2], runs_[i % 2], step, i / 2);
    }
  }

 private:
  static constexpr int kRunBytes = RunPlace<T>::kRunBytes;

  alignas(16) uint32_t runs_[2][kRunBytes / sizeof(uint32_t)];
  typename Conversion::Reader readers_[2];
};

template <class T>
class DequantizingMainloop {
 public:
  // `warp` counts within the team.
  CUTLASS_DEVICE DequantizingMainloop(Params const& params, Shared<T> shared, int warp)
      : gemm_(params.gemm),
        shared_(shared),
        tiles_(params, shared.groups()),
        stages_(params, shared.control()),
        mma_(shared.stage(0).b + token_chunk_offset<T>(0, first_block(warp) * 2 * kBlockSteps)),
        warp_(warp) {}

  // One batch of steps is decoded while the tensor cores multiply the one before. A K block's last
  // batch waits until the next block's weights have been asked for, and so covers their latency.
  template <class Callback>
  CUTLASS_DEVICE void run(int stages, typename T::Accumulators& sums, Callback all_started) {
    Tile tile;
    tiles_.next(tile);
    int const row = T::warp_row(warp_, 0) + lane_index() / kRuns;
    RunPlace<T> place(gemm_, tile, row, first_block(warp_) * kRuns + lane_index() % kRuns);
    Conversion const conversion(shared_.control(), tile_phase_, row);
    tile_phase_ ^= 1;
    auto const fetch = [&](int slot, int block) {
      return PackedWeights<T>(shared_, slot, place, conversion, block);
    };
    clear(sums);
    int slot = stages_.acquire();
    PackedWeights<T> weights = fetch(slot, 0);
    auto multiply = [&](int first_step, int end_step) {
#pragma unroll
      for (int step = first_step; step < end_step; step += kBatch) {
        DecodedStep decoded[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) weights.decode(decoded[i], step + i);
        mma_.start(sums[0], decoded, slot, step);
        mma_.template wait<1>();
      }
    };
    auto finish_block = [&](int block, PackedWeights<T> const& next) {
      multiply((block + 1) * kBlockSteps - kBatch, (block + 1) * kBlockSteps);
      weights = next;
    };
    auto all_but_the_last_batch = [&](int first_step) {
      multiply(first_step, kBlockSteps - kBatch);
      if constexpr (kBlocks == 2) {
        finish_block(0, fetch(slot, 1));
        multiply(kBlockSteps, 2 * kBlockSteps - kBatch);
      }
    };

    all_but_the_last_batch(0);
#pragma unroll 1
    while (--stages != 0) {
      int const previous = slot, next = stages_.acquire();
      place.scale_bits -= 8 * T::kTileK / T::kMicroBlock;
      finish_block(kBlocks - 1, fetch(next, 0));
      slot = next;
      multiply(0, kBatch);
      stages_.release(previous);
      all_but_the_last_batch(kBatch);
    }
    finish_block(kBlocks - 1, weights);
    all_started();
    mma_.template wait<0>();
    pin(sums);
    stages_.release(slot);
  }

 private:
  using Conversion = typename PackedWeights<T>::Conversion;
  static constexpr int kBlockSteps = Conversion::kSteps;
  static constexpr int kBlocks = T::kTileK / kBlockK / T::kDepthWarpgroups;  // Of each stage.
  // As many steps as registers allow.
  static constexpr int kBatch = T::kTileN < 32 ? kBlockSteps / 2 : 2;

  CUTLASS_DEVICE static int first_block(unsigned warp) {
    return T::kDepthWarpgroups > 1 ? warp / T::kRowWarps : 0;
  }

  Gemm const& gemm_;
  Shared<T> shared_;
  Scheduler<T> tiles_;
  StageReader<T> stages_;
  typename Conversion::Mma mma_;
  int warp_;
  uint32_t tile_phase_ = 0;
};

}  // namespace fp8gemm::persistent
