// Puts tokens into the order in which the dequantizing mainloop has its weights.
//
// The MMA takes two values from each of a row's four runs for every 16 bytes of a token. So within
// a K block, chunk 4 j + i of a token has to hold pair j of word i of all four runs.
#pragma once

#include "common/dependent_launch.cuh"
#include "epilogue/activation.cuh"
#include "formats/decoder.cuh"
#include "formats/microscales.h"
#include "gemm/persistent/policy.cuh"

namespace fp8gemm::persistent {

constexpr int kBlockChunks = kRuns * kRunWords;

// `word_of(run)` gives one word's pairs, and `store(j, chunk)` takes the chunk made of pairs j.
template <class WordOf, class Store>
CUTLASS_DEVICE void interleave_runs(WordOf word_of, Store store) {
  Pairs const runs[kRuns] = {word_of(0), word_of(1), word_of(2), word_of(3)};
#pragma unroll
  for (int j = 0; j < kWordPairs; ++j) {
    store(j, uint4{runs[0][j], runs[1][j], runs[2][j], runs[3][j]});
  }
}

// Where a token's chunk lies in a stage. It takes two boxes to hold a K block of bf16.
template <class T>
CUTLASS_DEVICE int token_chunk_offset(unsigned token, unsigned chunk) {
  return (chunk / 8 * T::kTileN + token) * kBoxBytes + (chunk % 8 ^ token % 8) * 16;
}

// A few bf16 tokens are reordered where they land, which saves a launch. Warps take eight tokens of
// one K block at a time.
template <class T>
struct ReorderedTokens : PlainTokens<T> {
  static constexpr int kBlocks = T::kTileK / kBlockK;
  static constexpr int kWarps = std::min(T::kTileN / 8 * kBlocks, kWarpgroupWarps);
  static constexpr int kHelpers = kWarps * kWarpThreads;

  CUTLASS_DEVICE static void help(Params const& params, Shared<T> shared, unsigned warp) {
    using Reader = Decoder<cutlass::bfloat16_t, T::kMicroBlock>;
    constexpr int kStep = 8 * kWarps / kBlocks;
    if (warp >= kWarps) return;
    Control<T>& control = shared.control();
    int const first_token = warp / kBlocks * 8;
    int offsets[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      int const chunk = warp % kBlocks * kBlockChunks + i * kRunWords + lane_index() / 8;
      offsets[i] = kept(token_chunk_offset<T>(first_token + lane_index() % 8, chunk));
    }
    Scheduler<T> tiles(params, shared.groups());
    for (Cursor cursor; tiles.has_next();) {
#pragma unroll 1
      for (int stages = tiles.next_depth(); stages != 0; --stages) {
        control.tokens_landed[cursor.slot].wait(cursor.phase);
#pragma unroll
        for (int token = 0; token < T::kTileN; token += kStep) {
          if (T::kTileN % kStep != 0 && first_token + token >= T::kTileN) break;
          auto chunk = [&](int i) {
            return shared.stage(cursor.slot).b + token * kBoxBytes + offsets[i];
          };
          interleave_runs(
              [&](int run) {
                return Reader().pairs(*reinterpret_cast<typename Reader::Word*>(chunk(run)));
              },
              [&](int j, uint4 pairs) { *reinterpret_cast<uint4*>(chunk(j)) = pairs; });
        }
        release_to_async_proxy();
        control.stage_full[cursor.slot].arrive();
        cursor.advance(params.shared.stages);
      }
    }
  }
};

// The word that starts `k` values into a row, with zeros past its end.
template <class Reader>
CUTLASS_DEVICE auto load_word(uint8_t const* row, int k, int length) {
  using Word = typename Reader::Word;
  uint8_t const* const first = row + int64_t(k) / kWordValues * Reader::kWordBytes;
  if (k + kWordValues <= length) return *reinterpret_cast<Word const*>(first);
  Word word;
  word.clear();
#pragma unroll
  for (int i = 0; i < Reader::kWordBytes; ++i) {
    if (k + i * kWordValues / Reader::kWordBytes < length) word[i / 4] |= first[i] << i % 4 * 8;
  }
  return word;
}

// Which token a row of the product has, or -1.
CUTLASS_DEVICE int source_of_token(Gemm const& gemm, int row) {
  if (gemm.token_rows == nullptr) return row;
  return row < gemm.groups[gemm.batches - 1] ? gemm.token_rows[row] : -1;
}

// Reads a word of each of a token's four runs. `load(words, row)` does that for one row of bytes.
template <class Word, class Load>
CUTLASS_DEVICE void load_token(Word (&words)[kRuns], Gemm const& gemm, int source, Load load) {
  load(words, static_cast<uint8_t const*>(gemm.b.data) + source * gemm.b.pitch);
  if constexpr (sizeof(Word) == kWordValues * sizeof(__nv_bfloat16)) {
    if (gemm.up_tokens == nullptr) return;
    Word up[kRuns];
    load(up, static_cast<uint8_t const*>(gemm.up_tokens) + source * gemm.b.pitch);
    epilogue::with_gate(gemm.gate.activation, [&](auto gated) {
#pragma unroll
      for (int i = 0; i < kRuns * kWordPairs; ++i) {
        auto& pair = reinterpret_cast<__nv_bfloat162*>(words)[i];
        float2 const a = __bfloat1622float2(pair);
        float2 const b = __bfloat1622float2(reinterpret_cast<__nv_bfloat162*>(up)[i]);
        pair = __floats2bfloat162_rn(gated(a.x, b.x), gated(a.y, b.y));
      }
    });
  }
}

// All other tokens go through a workspace, since many tiles of weights need each of them.
struct Preparation {
  static constexpr int kRows = 8, kBlocks = kWarpThreads / kRunWords;  // Per thread block.

  Gemm gemm;  // As it was given, but oriented.
  uint4* prepared;
};

template <class T>
__global__ void __launch_bounds__(Preparation::kRows* kWarpThreads)
    prepare_tokens(__grid_constant__ Preparation const job) {
  using Reader = Decoder<typename T::ElementB, T::kMicroBlock>;
  Gemm const& gemm = job.gemm;
  int const length = gemm.k, k_blocks = divide_up<unsigned>(length, kBlockK);
  unsigned const across = divide_up<int>(k_blocks, job.kBlocks);
  int const row = blockIdx.x / across * job.kRows + threadIdx.y;
  int const block = blockIdx.x % across * job.kBlocks + threadIdx.x / kRunWords;
  int const word = threadIdx.x % kRunWords;
  if (T::kGrouped) wait_for_preceding_kernel();  // Then the product may read its groups at once.
  release_following_kernel();
  wait_for_preceding_kernel();
  if (row >= gemm.b.rows || block >= k_blocks) return;
  int const source = source_of_token(gemm, row);
  if (source < 0) return;

  auto const k_of = [&](int run) {
    return block * kBlockK + run * kRunValues + word * kWordValues;
  };
  typename Reader::Word words[kRuns];
  load_token(words, gemm, source, [&](auto& loaded, uint8_t const* values) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      loaded[run] = load_word<Reader>(values, k_of(run), length);
  });
  auto const* const scales = static_cast<uint8_t const*>(gemm.b.block_scale.data);
  uint4* const chunks = job.prepared + (int64_t(row) * k_blocks + block) * kBlockChunks;
  interleave_runs(
      [&](int run) {
        int64_t const offset = microscale_offset(row, k_of(run) / T::kMicroBlock,
                                                 atoms_across(length, T::kMicroBlock));
        Reader const reader(Reader::kHasScales && k_of(run) < length ? scales[offset] : 0);
        return reader.pairs(words[run]);
      },
      [&](int j, uint4 pairs) { chunks[j * kRunWords + word] = pairs; });
}

template <class T>
struct PreparedTokens : PlainTokens<T> {
  static constexpr bool kGathers = T::kGrouping == Grouping::kM;

  static int64_t row_bytes(Gemm const& gemm) {
    return divide_up(gemm.k, kBlockK) * kBlockK * sizeof(cutlass::bfloat16_t);
  }

  static int64_t use_workspace(Gemm& gemm, void const* workspace) {
    gemm.b.data = workspace;
    gemm.b.pitch = row_bytes(gemm);
    return gemm.b.rows * gemm.b.pitch;
  }

  static Error prepare(Gemm const& gemm, void* workspace, Queue queue) {
    Preparation const job{gemm, static_cast<uint4*>(workspace)};
    int64_t const blocks =
        divide_up(gemm.b.rows, job.kRows) * divide_up(gemm.k, job.kBlocks * kBlockK);
    return queue.launch(prepare_tokens<T>, job, blocks, dim3(kWarpThreads, job.kRows));
  }
};

}  // namespace fp8gemm::persistent
