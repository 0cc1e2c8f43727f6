// The arguments of the quantisers, under the rules of common/abi.h.
#pragma once

#include "common/abi.h"

namespace fp8gemm::quantize {

// What shares a scale: everything, a row, 1 x 128 values, 128 x 128, or a microscale's 32 or 16.
enum class Granularity : int64_t { kTensor, kRow, kSegment, kBlock, kMx, kNvfp4 };

enum class Format : int32_t { kE4m3, kE5m2, kE2m1, kE2m3, kE3m2 };

// How an MX scale becomes a power of two; docs/microscaling.md has the rules. FP32 scales heed
// only kRatioCeil.
enum class Rounding : int32_t { kFloor, kCeil, kEven, kRatioCeil };

// data = cast(x / scale), where scale = largest magnitude / largest_value unless it is given.
struct Job {
  void const* x;
  DataType type;
  int64_t row_stride, column_stride;
  alignas(8) int rows;
  alignas(8) int columns;
  uint8_t* data;  // Row-major, with a pitch that is a multiple of 16.
  int64_t pitch;
  alignas(8) Format format;
  Granularity granularity;
  // Microscales are swizzled bytes, and the given scale is NVFP4's global one.
  Scaling scaling;
  alignas(8) Rounding rounding;
  alignas(8) float largest_value;
  unsigned* magnitudes;  // A word per scale, for jobs that take two passes. Null for the others.
};

}  // namespace fp8gemm::quantize
