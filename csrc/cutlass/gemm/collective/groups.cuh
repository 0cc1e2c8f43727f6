// CUTLASS's grouped kernels read each group's sizes, addresses and strides from arrays. A small
// kernel fills those from the offsets, so the host never sees them.
#pragma once

#include "common/launch.cuh"
#include "formats/microscales.h"
#include "gemm/collective/parts.cuh"
#include "scheduler/groups.cuh"

namespace fp8gemm::collective {

template <class T, class Parts>
class Groups {
 public:
  using Arguments = typename Parts::Kernel::Arguments;
  static_assert(T::kRaggedTokens, "Groups divide the tokens.");

  // Lays the arrays out in the workspace, after the bytes that are taken already.
  Groups(Arguments const& common, Gemm const& gemm, void* workspace, int64_t taken)
      : arguments_(common), gemm_(gemm), bytes_(taken) {
    auto const allocate = [&](auto*& array, int64_t count) {
      constexpr int64_t kAlignment = 256;
      bytes_ = cute::round_up(bytes_, kAlignment);
      array = reinterpret_cast<decltype(+array)>(reinterpret_cast<uintptr_t>(workspace) + bytes_);
      bytes_ += count * sizeof(*array);
    };
    Parts::describe_matrices(arguments_, gemm,
                             [&](auto*& array, auto) { allocate(array, gemm.batches); });
    allocate(first_tokens_, gemm.batches);
    allocate(unit_scale_, 1);
    if constexpr (T::kMicroscaled) {
      allocate(microscales_, first_band(gemm.batches, T::tokens(gemm).rows) * band_bytes());
    }
    arguments_.epilogue.thread = Parts::Visitors::arguments(gemm, first_tokens_);
  }

  int64_t bytes() const { return bytes_; }
  Arguments const& arguments() const { return arguments_; }

  Error fill(Queue queue) const;

  // For a block of kAtomRows threads, of which a group has several if it has microscales to move.
  CUTLASS_DEVICE void fill_group(int group, int part, int parts) const {
    int begin = 0;
    if constexpr (T::kGrouping != Grouping::kMasked) {  // An offset may lie below an earlier one.
      for (int other = lane_index(); other < group; other += kWarpThreads) {
        begin = max(begin, group_end<T>(gemm_, other));
      }
      begin = __reduce_max_sync(~0u, begin);
    }
    int const end = max(group_end<T>(gemm_, group), begin);
    if (threadIdx.x == 0 && part == 0) describe_group(group, begin, end);
    if constexpr (T::kMicroscaled) {
      for (int band = part; band * int64_t(kAtomRows) < end - begin; band += parts) {
        move_microscales(group, begin, end, band * kAtomRows + threadIdx.x);
      }
    }
  }

  CUTLASS_HOST_DEVICE void describe_group(int group, int begin, int end) const {
    Gemm own = gemm_;
    own.batches = 1;
    enter(T::kTransposed ? own.b : own.a, group, begin, end);
    enter(T::kTransposed ? own.a : own.b, group, 0, T::channels(gemm_).rows);
    if constexpr (T::kMicroscaled) {
      (T::kTransposed ? own.b : own.a).block_scale.data = microscales_of(group, begin);
    }
    int64_t const pitch = T::kTransposed ? own.out.column_stride : own.out.row_stride;
    own.out.data = static_cast<typename T::ElementOut*>(own.out.data) +
                   group * own.out.batch_stride + begin * pitch;
    Parts::describe_matrices(arguments_, own,
                             [&](auto* array, auto value) { array[group] = value; });
    first_tokens_[group] = begin;
    if (group == 0) *unit_scale_ = 1.0f;
  }

  // A group's microscales have to start on an atom, so they are copied. `row` counts from `begin`.
  CUTLASS_HOST_DEVICE void move_microscales(int group, int begin, int end, int row) const {
    if (row >= end - begin) return;
    auto const* const source = static_cast<uint8_t const*>(T::tokens(gemm_).block_scale.data);
    uint8_t* const target = microscales_of(group, begin);
    int const atoms = band_bytes() / kAtomBytes;
    for (int column = 0; column < atoms * kAtomColumns; column += kAtomColumns) {
      *reinterpret_cast<uint32_t*>(target + microscale_offset(row, column, atoms)) =
          *reinterpret_cast<uint32_t const*>(source +
                                             microscale_offset(begin + row, column, atoms));
    }
  }

 private:
  CUTLASS_HOST_DEVICE void enter(Operand& operand, int group, int begin, int end) const {
    View& scale = operand.block_scale;
    operand.rows = end - begin;
    operand.data = static_cast<char const*>(operand.data) + group * operand.batch_stride +
                   begin * operand.pitch;
    if (scale.data == nullptr) {  // The epilogue scales these by channel.
      scale = {unit_scale_, DataType::kFloat32, 0, 0, 0};
    } else {
      using Scale = std::conditional_t<T::kMicroscaled, uint8_t, float>;
      scale.data = static_cast<Scale const*>(scale.data) + group * scale.batch_stride +
                   begin * scale.row_stride;
    }
  }

  // A band is a row of atoms. With one to spare for each group, no group's place depends on
  // another.
  CUTLASS_HOST_DEVICE static int64_t first_band(int64_t group, int64_t begin) {
    return begin / kAtomRows + group;
  }
  CUTLASS_HOST_DEVICE int64_t band_bytes() const {
    return int64_t(atoms_across(gemm_.k, T::kMicroBlock)) * kAtomBytes;
  }
  CUTLASS_HOST_DEVICE uint8_t* microscales_of(int group, int begin) const {
    return microscales_ + first_band(group, begin) * band_bytes();
  }

  Arguments arguments_;
  Gemm gemm_;
  int64_t bytes_;
  int32_t* first_tokens_;
  float* unit_scale_;
  uint8_t* microscales_ = nullptr;
};

template <class Groups, int kParts>
__global__ void __launch_bounds__(kAtomRows) fill_groups(__grid_constant__ Groups const groups) {
  wait_for_preceding_kernel();
  release_following_kernel();
  groups.fill_group(blockIdx.x / kParts, blockIdx.x % kParts, kParts);
}

template <class T, class Parts>
Error Groups<T, Parts>::fill(Queue queue) const {
  constexpr int kParts = T::kMicroscaled ? 8 : 1;
  return queue.launch(fill_groups<Groups, kParts>, *this, gemm_.batches * kParts, kAtomRows);
}

}  // namespace fp8gemm::collective
