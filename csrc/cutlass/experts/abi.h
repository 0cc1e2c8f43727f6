// The arguments of the kernels around an expert layer's products, under the rules of common/abi.h.
#pragma once

#include "common/abi.h"

namespace fp8gemm::experts {

// A matrix of bf16, fp16 or fp32 with contiguous rows.
struct Tokens {
  void* data;
  DataType type;
  int64_t pitch;  // In elements.
  alignas(8) int rows;
  alignas(8) int columns;
};

// The layer's input. With scales, it is e4m3 in rows that start on 16 bytes, and its type is
// unused.
struct Input {
  Tokens values;
  View scale;  // FP32, with a column for every 128 values.
};

// A token and one of its experts make a pair. Pairs are numbered token by token.
struct Routing {
  void const* ids;
  int64_t ids_are_wide;  // int64, or else int32.
  View weights;          // One per pair, contiguous, for its result. If absent, they are 1.
  View input_weights;    // The same for its token.
  alignas(8) int top_k;
  alignas(8) int experts;
};

// What a product reads: e4m3 with 1 x 128 scales, or bf16 if there is no place for scales.
struct Rows {
  void* data;
  int64_t pitch;  // In elements, and a multiple of 16.
  Scaling scaling;
  int64_t rounds_up;  // Whether scales are powers of two.
};

// Gives each pair a row, sorted by expert and then by number, and puts its token there.
struct Scatter {
  Input x;
  Routing routing;
  alignas(8) int alignment;  // Each expert's rows are padded to a multiple of this.
  Rows out;
  int32_t* ends;    // Of each expert's rows.
  int32_t* places;  // Each pair's row, or -1 if its expert is not here.
};

// A Scatter that leaves each token in its own row of `out`, if there is one, and says what the
// sorted rows have. Tokens have no weights here.
struct Route {
  Scatter scatter;
  int32_t* sources;  // Each row's pair divided by `divisor`, or -1.
  alignas(8) int divisor;
  alignas(8) int rows;
};

// Tokens that come sorted, in a batch for each expert. Only a window of each batch is taken, of as
// many rows as its Tokens have.
struct Batches {
  int32_t const* counts;  // From a batch's start, how many of its tokens count.
  alignas(8) int experts;
  alignas(8) int skipped;    // Tokens before the window.
  alignas(8) int alignment;  // As in Scatter.
  int64_t stride;            // Between the batches of its Tokens, in elements.
};

// Puts the batches' tokens behind each other.
struct Join {
  Input x;
  Batches batches;
  Rows out;
  int32_t* ends;
};

// The reverse, for rows of bf16. It leaves the rest of each batch as it is.
struct Split {
  Tokens rows;
  Batches batches;
  Tokens out;
};

// Applies an activation. If it is gated, rows hold the gate's values and then the up projection's.
struct Activate {
  Tokens both;
  int32_t const* end;  // How many rows count, or null for all.
  Activation activation;
  Rows out;
  int64_t is_gated;
};

// Adds up each token's rows, times their weights, in the order of its pairs.
struct Combine {
  Tokens rows;
  Routing routing;
  int32_t const* places;
  Tokens out;
};

// A stack of matrices: e4m3 whose scales are all in Operand::scale, or FP4 with microscales too.
// That has FP32 values, and fewer than 2^31.
struct Weights {
  Operand matrices;
  int64_t row_shift;  // A scale serves two to this power of rows.
  View bias;
};

// The whole layer for a few tokens.
struct Direct {
  Tokens x;
  Routing routing;
  Weights gate_up, down;
  int64_t micro_block;  // Or 0.
  Activation activation;
  int64_t is_gated;
  Tokens inner;  // A row of bf16 for each pair.
  Tokens out;
};

}  // namespace fp8gemm::experts
