// The C interface of a kernel library. fp8gemm/_abi.py mirrors these structs field by field.
#pragma once

#include <cstdint>

namespace fp8gemm {

enum class DataType : int64_t { kFloat32, kFloat16, kBFloat16 };

// A strided matrix of scales or biases. A stride of zero broadcasts.
struct View {
  void const* data;
  DataType type;
  int64_t row_stride, column_stride, batch_stride;
};

// A matrix of `rows` x K with K contiguous, and strides in bytes. Its scale's columns run along K.
struct Operand {
  void const* data;
  int64_t rows, pitch, batch_stride;
  View scale;
  uint8_t const* microscales;  // Swizzled. With these, `scale` is the global scale or empty.
};

struct Output {
  void* data;
  int64_t row_stride, column_stride, batch_stride;
  int64_t aligned;  // Base, pitch and row length are all multiples of 16 bytes.
};

// out = cast(result_scale * (alpha * (a * a.scale) (b * b.scale)^T + bias + beta * out))
struct Gemm {
  Operand a, b;
  int64_t k, batches;
  int32_t const* groups;  // For grouped kernels, one number per batch: see Grouping.
  Output out;
  View bias;
  float const* result_scale;
  float alpha, beta;
};

// The axis along which successive tiles advance.
enum class Raster : int64_t { kAlongM, kAlongN };

// The run-time half of a configuration, in tile coordinates.
struct Options {
  int64_t cluster_m, cluster_n;
  int64_t split_k, stream_k;
  int64_t swizzle;
  Raster raster;
  int64_t stages;    // Zero leaves it to the kernel.
  int64_t share_sm;  // Leave half of an SM's shared memory to the next kernel.
  int64_t dependent_launch;
  int64_t sm_count, device;
};

// What changes from one launch of a plan to the next.
struct Call {
  void const *a, *b, *scale_a, *scale_b, *global_a, *global_b, *bias;
  float const* result_scale;
  int32_t const* groups;
  void *out, *workspace, *stream;
  float alpha, beta;
};

// Null, or a static string that says what went wrong.
using Error = char const*;

}  // namespace fp8gemm
