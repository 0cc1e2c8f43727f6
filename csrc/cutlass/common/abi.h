// The C interface of a kernel library. fp8gemm/_core/kernels/abi.py mirrors these structs, and
// every library is compiled with assertions that the two agree.
//
// Each field of a kernel's arguments takes one 64-bit word, so that any of them can be left open
// until the call: see program.cuh.
#pragma once

#include <cstdint>

namespace fp8gemm {

enum class DataType : int64_t { kFloat32, kFloat16, kBFloat16 };

// A strided matrix of scales or biases. A stride of zero broadcasts, and null means absent.
struct View {
  void const* data;
  DataType type;
  int64_t row_stride, column_stride, batch_stride;
};

// A matrix of `rows` x K with K contiguous, and strides in bytes.
struct Operand {
  void const* data;
  int64_t rows, pitch, batch_stride;
  // For the mainloop: FP32 with columns along K, or swizzled microscales. FP8 weights may lack
  // those beside bf16 tokens.
  View block_scale;
  View scale;  // For the epilogue: one per row, or one for all.
};

// A matrix of the output's shape and type.
struct Output {
  void* data;
  int64_t row_stride, column_stride, batch_stride;
  int64_t aligned;  // Base, pitch and row length are all multiples of 16 bytes.
};

// How values are brought into FP8's range: scale = largest magnitude / largest value.
struct Scaling {
  float* scale;
  float const* given_scale;  // Used in place of that, if there is one.
  int64_t scale_pitch;       // Between the columns of 1 x 128 scales, whose rows are contiguous.
  alignas(8) float largest_amax;
};

enum class Function : int64_t {
  kSilu,
  kGelu,
  kGeluTanh,
  kClamped,
  kQuickGelu,
  kRelu,
  kRelu2,
  kSitu,
  kCappedSilu
};

struct Activation {
  Function function;
  alignas(8) float first;  // Its numbers, if it has any: see epilogue/activation.cuh.
  alignas(8) float second;
  alignas(8) float third;
};

// The second weights of a gated product, which are multiplied by the activation of the first. Their
// microscales follow the first's, in the same tensor.
struct Gate {
  Operand up;
  View up_bias;
  Activation activation;
};

// (a * its scales) (b * its scales)^T, and the inputs of epilogue/operations.cuh.
struct Gemm {
  Operand a, b;
  int64_t k, batches;
  int32_t const* groups;  // For grouped kernels, one number per batch: see Grouping.
  Output out;
  alignas(8) float alpha;
  View bias;
  alignas(8) float beta;
  float const* result_scale;
  // If not null, the row of `a` that each row of the product is made from, or -1. Only for kernels
  // that gather. For FP8, it is then below 4 GiB, its scales' rows are contiguous, and zeros pad
  // its K.
  int32_t const* token_rows;
  // If not null, the tokens are gate.activation(a) times these, which lie as `a` does. Only for
  // kernels that prepare their tokens.
  void const* up_tokens;
  Output addend;
  View channel_factors;  // For each batch, what its channels are multiplied by before the addend.
  Gate gate;             // Without a second set of weights, only its activation counts.
  Scaling scaling;
};

// The axis along which successive tiles advance.
enum class Raster : int64_t { kAlongM, kAlongN };

// The run-time half of a configuration, in tile coordinates.
struct Options {
  int64_t sm_count, device;
  int64_t dependent_launch;
  int64_t cluster_m, cluster_n;
  int64_t split_k, stream_k;
  int64_t swizzle;
  Raster raster;
  int64_t stages;          // Zero leaves it to the kernel.
  int64_t share_sm;        // Leave half of an SM's shared memory to the next kernel.
  int64_t short_groups;    // Most groups fit one row of tiles, so their weights are read once.
  int64_t settled_groups;  // Gemm::groups was complete before the preceding kernel began its work.
  int64_t prefetch_bytes;  // What memory could have delivered while it idles before this kernel.
};

class Step;

// The kernels that one call launches, in order.
struct Program {
  Step* first;
  int64_t device, context;  // The latter is the driver's id.
  void* scratch;            // Left open. It is the temporary memory of all steps.
  int64_t scratch_bytes;
};

// Null, or a static string that says what went wrong.
using Error = char const*;

}  // namespace fp8gemm
