// A norm, all that goes with it, and quantisation, in one pass. A block holds a row in its
// registers, or several short rows, each in a warp or a part of one.
#pragma once

#include "common/launch.cuh"
#include "quantize/kernels.cuh"

namespace fp8gemm::quantize {

// Contiguous rows, each of which serves `repeats` tokens in turn. Null means absent.
struct Spread {
  void* data;
  DataType type;
  int64_t pitch;  // In elements.
  alignas(8) unsigned repeats;
  alignas(8) float offset;  // Added to the values of a factor.
};

// The arguments, under the rules of common/abi.h:
//
//   sum = x + addend
//   data = (normalised(sum) * weight + bias) * scale + shift
//
// The job has a scale per row, per segment, or a given one. Without a place for scales, its data
// has `wide_type` and its pitch counts elements.
struct NormJob {
  Job job;
  alignas(8) float epsilon;
  Spread weight;  // It has the type of x, or FP32.
  DataType wide_type;
  int64_t is_centred;  // LayerNorm, or else RMSNorm.
  Spread addend, sum;  // Both have the type of x.
  Spread bias, scale, shift;
  alignas(8) unsigned heads;  // So many rows of x touch, and job.row_stride leads to the next ones.
};

constexpr int kNormVectors = 2;  // Per thread.

// In an order that depends on the row's length alone. A kernel may call each instance once.
template <int kInstance>
__device__ __forceinline__ float sum_over_block(float own) {
  __shared__ float by_warp[kWarpThreads];
  auto over_warp = [](float value) {
#pragma unroll
    for (int distance = kWarpThreads / 2; distance != 0; distance /= 2) {
      if (distance < blockDim.x) value += __shfl_xor_sync(~0u, value, distance);
    }
    return value;
  };
  unsigned const lane = lane_index();
  own = over_warp(own);
  if (blockDim.x <= kWarpThreads) return own;
  if (lane == 0) by_warp[threadIdx.x / kWarpThreads] = own;
  sync_block();
  return over_warp(lane < blockDim.x / kWarpThreads ? by_warp[lane] : 0.0f);
}

// A thread's share of a row. What lies past the row's end is zero.
class NormalisedRow {
 public:
  __device__ __forceinline__ NormalisedRow(NormJob const& norm, unsigned row)
      : norm_(norm), job_(norm.job), row_(row) {}

  // Without kFull, it is RMSNorm with a weight and nothing else.
  template <class Element, class Weight, bool kFull>
  __device__ __forceinline__ void load() {
    Vector<Element> x[kNormVectors];
    Vector<Weight> weight[kNormVectors];
    read(x, input_row<Element>(row_), job_.column_stride);
    prefetch_a_later_row<Element>();
    if (kFull && norm_.addend.data != nullptr) add_and_store(x);
    bool const has_weight = !kFull || norm_.weight.data != nullptr;
    if (has_weight) read(weight, static_cast<Weight const*>(norm_.weight.data), 1);
    for_each([&](int i, int j) { values_[i][j] = x[i][j]; });
    if (kFull && norm_.is_centred) centre();

    float squares = 0.0f;
    for_each([&](int i, int j) { squares = fmaf(values_[i][j], values_[i][j], squares); });
    float const factor = rsqrtf(sum_over_block<0>(squares) / job_.columns + norm_.epsilon);
    for_each([&](int i, int j) { values_[i][j] *= factor; });
    if (has_weight)
      for_each([&](int i, int j) { values_[i][j] *= weight[i][j] + norm_.weight.offset; });
    if constexpr (kFull) {
      apply(norm_.bias, [](float& value, float bias) { value += bias; });
      apply(norm_.scale, [&](float& value, float scale) { value *= scale + norm_.scale.offset; });
      apply(norm_.shift, [](float& value, float shift) { value += shift; });
    }
  }

  __device__ __forceinline__ void store_wide() const {
    with_type(norm_.wide_type, [&](auto element) {
      write(reinterpret_cast<decltype(element)*>(job_.data) + row_ * job_.pitch,
            [&](int i, int j) { return values_[i][j]; });
    });
  }

  __device__ __forceinline__ void store_segments() const {
#pragma unroll
    for (int i = 0; i < kNormVectors; ++i) {
      Magnitude largest = largest_of(values_of(i));
#pragma unroll
      for (int distance = 1; distance < kScaleBlock / kWidth; distance *= 2) {
        largest = max(largest, __shfl_xor_sync(~0u, largest, distance));
      }
      float const scale = scale_for(job_, largest);
      int const column = column_of(i);
      store(job_, row_, column, 1.0f / scale, values_of(i));
      if (column % kScaleBlock == 0 && column < job_.columns) {
        job_.scaling.scale[column / kScaleBlock * job_.scaling.scale_pitch + row_] = scale;
      }
    }
  }

  __device__ __forceinline__ void store_whole() const {
    Magnitude largest = 0;
#pragma unroll
    for (int i = 0; i < kNormVectors; ++i) largest = max(largest, largest_of(values_of(i)));
    float const* const given = job_.scaling.given_scale;
    float const scale = given != nullptr ? *given : scale_for(job_, largest_along_x(largest));
#pragma unroll
    for (int i = 0; i < kNormVectors; ++i) {
      store(job_, row_, column_of(i), 1.0f / scale, values_of(i));
    }
    if (threadIdx.x == 0 && (given == nullptr || row_ == 0)) {
      job_.scaling.scale[row_] = scale;
    }
  }

 private:
  __device__ __forceinline__ static int column_of(int i) {
    return (i * blockDim.x + threadIdx.x) * kWidth;
  }
  __device__ __forceinline__ int count_of(int i) const { return job_.columns - column_of(i); }

  template <class Visit>
  __device__ __forceinline__ static void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kNormVectors * kWidth; ++i) visit(i / kWidth, i % kWidth);
  }

  template <class Use>
  __device__ __forceinline__ static void with_type(DataType type, Use use) {
    if (type == DataType::kBFloat16) return use(__nv_bfloat16{});
    type == DataType::kFloat16 ? use(__half{}) : use(float{});
  }

  template <class Element>
  __device__ __forceinline__ Element const* input_row(unsigned row) const {
    auto const* const x = static_cast<Element const*>(job_.x);
    if (norm_.heads == 1) return x + row * job_.row_stride;
    return x + row / norm_.heads * job_.row_stride + int64_t(row % norm_.heads) * job_.columns;
  }

  template <class Element>
  __device__ __forceinline__ Element* row_in(Spread const& spread) const {
    auto* const first = static_cast<Element*>(spread.data);
    return row_ < spread.repeats ? first : first + row_ / spread.repeats * spread.pitch;
  }

  template <class Element>
  __device__ __forceinline__ void read(Vector<Element> (&vectors)[kNormVectors], Element const* row,
                                       int64_t stride) const {
    quantize::load(vectors, row + column_of(0) * stride, stride, blockDim.x * kWidth * stride,
                   [&](int i) { return count_of(i); });
  }

  // A block spends most of its time adding up, so its own loads alone would leave memory idle.
  template <class Element>
  __device__ __forceinline__ void prefetch_a_later_row() const {
    constexpr int kThreadsAhead = 1 << 18, kPerLine = 128 / sizeof(Element);
    int64_t const later = int64_t(row_) + (kThreadsAhead >> (31 - __clz(blockDim.x)));
    int const column = threadIdx.x * kPerLine;
    if (later < job_.rows && column < job_.columns && job_.column_stride == 1) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(input_row<Element>(later) + column));
    }
  }

  // The row is aligned, and has room for whole vectors.
  template <class Element, class ValueAt>
  __device__ __forceinline__ void write(Element* row, ValueAt value_at) const {
    Vector<Element> vectors[kNormVectors];
    for_each(
        [&](int i, int j) { reinterpret_cast<Element*>(vectors[i].words)[j] = value_at(i, j); });
#pragma unroll
    for (int i = 0; i < kNormVectors; ++i) {
      if (count_of(i) > 0) *reinterpret_cast<Vector<Element>*>(row + column_of(i)) = vectors[i];
    }
  }

  // The norm sees the sum as it is stored.
  template <class Element>
  __device__ __forceinline__ void add_and_store(Vector<Element> (&x)[kNormVectors]) const {
    Vector<Element> addend[kNormVectors];
    read(addend, row_in<Element>(norm_.addend), 1);
    for_each([&](int i, int j) {
      reinterpret_cast<Element*>(addend[i].words)[j] = x[i][j] + addend[i][j];
    });
    x[0] = addend[0], x[1] = addend[1];
    write(row_in<Element>(norm_.sum),
          [&](int i, int j) { return reinterpret_cast<Element*>(x[i].words)[j]; });
  }

  __device__ __forceinline__ void centre() {
    float sum = 0.0f;
    for_each([&](int i, int j) { sum += values_[i][j]; });
    float const mean = sum_over_block<1>(sum) / job_.columns;
    for_each([&](int i, int j) { values_[i][j] = j < count_of(i) ? values_[i][j] - mean : 0.0f; });
  }

  template <class Change>
  __device__ __forceinline__ void apply(Spread const& spread, Change change) {
    if (spread.data == nullptr) return;
    with_type(spread.type, [&](auto element) {
      Vector<decltype(element)> vectors[kNormVectors];
      read(vectors, row_in<decltype(element)>(spread), 1);
      for_each([&](int i, int j) { change(values_[i][j], vectors[i][j]); });
    });
  }

  struct Values {
    float const* first;
    __device__ __forceinline__ float operator()(int j) const { return first[j]; }
  };
  __device__ __forceinline__ Values values_of(int i) const { return {values_[i]}; }

  NormJob const& norm_;
  Job const& job_;
  unsigned row_;
  float values_[kNormVectors][kWidth];
};

template <class Element, class Weight, bool kFull>
__global__ void __launch_bounds__(kMostThreads) normalise(__grid_constant__ NormJob const norm) {
  unsigned const number = blockIdx.x * blockDim.y + threadIdx.y;
  NormalisedRow row(norm, number);
  join_chain();
  if (number >= norm.job.rows) return;
  row.load<Element, Weight, kFull>();
  if (norm.job.scaling.scale == nullptr) {
    row.store_wide();
  } else if (norm.job.granularity == Granularity::kSegment) {
    row.store_segments();
  } else {
    row.store_whole();
  }
}

template <class Element>
auto norm_kernel(NormJob const& norm) {
  bool const is_full = norm.is_centred || norm.addend.data || !norm.weight.data || norm.bias.data ||
                       norm.scale.data || norm.shift.data;
  if (norm.weight.data != nullptr && norm.weight.type == DataType::kFloat32) {
    return is_full ? normalise<Element, float, true> : normalise<Element, float, false>;
  }
  return is_full ? normalise<Element, Element, true> : normalise<Element, Element, false>;
}

inline Error launch_norm(NormJob const& norm, Queue queue) {
  constexpr int kThreadColumns = kNormVectors * kWidth, kBlockThreads = 256;
  int64_t const needed = (norm.job.columns + kThreadColumns - 1) / kThreadColumns;
  int64_t threads = (needed + kWarpThreads - 1) / kWarpThreads * kWarpThreads;
  // An attention head would leave most of a warp idle. The quantisers count on whole warps.
  while (norm.job.scaling.scale == nullptr && threads > 4 && threads >= 2 * needed) threads /= 2;
  if (threads > kMostThreads) return "the rows are too long to normalise";
  auto* kernel = norm_kernel<float>(norm);
  if (norm.job.type == DataType::kFloat16) kernel = norm_kernel<__half>(norm);
  if (norm.job.type == DataType::kBFloat16) kernel = norm_kernel<__nv_bfloat16>(norm);
  int const together = threads <= kWarpThreads ? kBlockThreads / threads : 1;
  return queue.launch(kernel, norm, (norm.job.rows + together - 1) / together,
                      dim3(threads, together));
}

using NormStep = SimpleStep<NormJob, launch_norm>;

}  // namespace fp8gemm::quantize
