// The C interface of the quantisers. fp8gemm/_abi.py mirrors this struct field by field.
#pragma once

#include "common/abi.h"

namespace fp8gemm::quantize {

// What shares a scale: everything, a row, 1 x 128 values, 128 x 128, or a microscale's 32 or 16.
enum class Granularity : int64_t { kTensor, kRow, kSegment, kBlock, kMx, kNvfp4 };

enum class Format : int32_t { kE4m3, kE5m2, kE2m1 };

// How an MX scale becomes a power of two; docs/microscaling.md has the rules.
enum class Rounding : int32_t { kFloor, kCeil, kEven, kRatioCeil };

// data = cast(x / scale), where scale = largest magnitude / largest_value unless it is given.
struct Job {
  void const* x;
  uint8_t* data;  // Row-major, with a pitch that is a multiple of 16.
  float* scale;   // Column-major for segments, swizzled bytes for microscales, or else row-major.
  float const* given_scale;  // For NVFP4, the global scale.
  unsigned* magnitudes;  // A word per scale, for jobs that take two passes. Null for the others.
  void* stream;
  DataType type;
  int64_t row_stride, column_stride, pitch;
  Granularity granularity;
  int32_t rows, columns;
  Format format;
  Rounding rounding;
  int32_t dependent_launch, device;
  float smallest_amax, largest_amax, largest_value;
};

}  // namespace fp8gemm::quantize
