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
  Tokens x;
  Routing routing;
  alignas(8) int alignment;  // Each expert's rows are padded to a multiple of this.
  Rows out;
  int32_t* ends;    // Of each expert's rows.
  int32_t* places;  // Each pair's row, or -1 if its expert is not here.
  // If not null, each token is put into its own row, and this says which token each sorted row has.
  // Then tokens have no weights.
  int32_t* token_rows;
};

// A Scatter with no tokens to move. Its `token_rows` get each row's pair, or -1, up to `rows`.
struct Route {
  Scatter scatter;
  alignas(8) int rows;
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

// A stack of e4m3 matrices, whose scales are all in Operand::scale.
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
  Activation activation;
  int64_t is_gated;
  Tokens inner;  // A row of bf16 for each pair.
  Tokens out;
};

}  // namespace fp8gemm::experts
