// The C interface of the quantisers. fp8gemm/_abi.py mirrors this struct field by field.
#pragma once

#include "common/abi.h"

namespace fp8gemm::quantize {

// What shares a scale: everything, a row, 1 x 128 values, or 128 x 128.
enum class Granularity : int64_t { kTensor, kRow, kSegment, kBlock };

// data = cast(x / scale), where scale = largest magnitude / largest FP8 value unless it is given.
struct Job {
  void const* x;
  uint8_t* data;  // Row-major, with a pitch that is a multiple of 16.
  float* scale;   // Column-major for segments, and row-major otherwise.
  float const* given_scale;
  unsigned* magnitudes;  // A word per scale, for jobs that take two passes. Null for the others.
  void* stream;
  DataType type;
  int64_t row_stride, column_stride, pitch;
  Granularity granularity;
  int32_t rows, columns;
  int32_t to_e5m2, dependent_launch, device;
  float smallest_amax, largest_amax;
};

}  // namespace fp8gemm::quantize
