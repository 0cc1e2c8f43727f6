// The host side of the persistent kernel: sizes the grid and shared memory, and launches.
#pragma once

#include <climits>
#include <cute/layout.hpp>  // It declares device variables, which both passes have to see.

#include "common/launch.cuh"
#include "gemm/persistent/shared_layout.cuh"
#include "gemm/persistent/tensor_map.cuh"

// Sparing the host pass the MMA headers saves a third of the compile time.
#ifdef __CUDA_ARCH__
#include "gemm/persistent/block.cuh"
#endif

namespace fp8gemm::persistent {

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocksPerSm)
    gemm_kernel(__grid_constant__ ParamsOf<T> const params) {
#ifdef __CUDA_ARCH__
  extern __shared__ __align__(1024) uint8_t memory[];
  run_block<T>(params, memory);
#endif
}

template <class Spec, template <class> class Policy>
class PersistentGemm {
 public:
  using Arguments = Gemm;

  Error plan(Gemm const& given, Options const& options, int64_t& workspace) {
    Gemm gemm = T::orient(given);
    if (T::kMicroscaled && gemm.k > INT_MAX / 4) return "K is too long for microscales";
    bool const gathers = T::kGathersInLoader ? options.cluster_n == 1 : Tokens::kGathers;
    if (gemm.token_rows != nullptr && !gathers) return "this configuration cannot gather tokens";
    if (gemm.up_tokens != nullptr && !Tokens::kGathers) return "this kernel cannot gate tokens";
    workspace = Tokens::use_workspace(gemm, nullptr);
    // The kernel that gathers tokens has read the groups before it lets this one start.
    params_.settled_groups = options.settled_groups || Tokens::kGathers;
    dependent_launch_ = options.dependent_launch;
    Grid& grid = params_.grid;
    int64_t const k_blocks = divide_up(gemm.k, T::kTileK);
    grid.cluster_m = options.cluster_m;
    grid.cluster_n = options.cluster_n;
    grid.splits = int(std::min(options.split_k, k_blocks));

    int64_t const clusters_m = divide_up(gemm.a.rows, T::kResultsM * options.cluster_m);
    int64_t const clusters_n = divide_up(gemm.b.rows, T::kTileN * options.cluster_n);
    int64_t const work = clusters_m * clusters_n * gemm.batches;  // At most, if they are grouped.
    if (work > INT_MAX / 2) return "the problem has too many tiles";
    params_.order =
        TileOrder(gemm.batches, clusters_m, clusters_n, options.swizzle, options.raster);
    if constexpr (T::kGrouped) shape_groups(T::kRaggedM ? clusters_n : clusters_m, options.swizzle);

    // Experts' weights are decoded faster by two blocks on each SM, which fill each other's pauses.
    bool const doubles = T::kMicroscaled && T::kGrouped && options.share_sm;
    int64_t const places = options.sm_count * (doubles ? T::kBlocksPerSm : 1);
    int64_t const slots = std::max<int64_t>(places / cluster_size(), 1);
    int64_t const blocks_each = divide_up(k_blocks, grid.splits) * divide_up(work, slots);
    int whole_sm;
    FP8GEMM_TRY(
        cudaDeviceGetAttribute(&whole_sm, cudaDevAttrMaxSharedMemoryPerBlockOptin, options.device));
    FP8GEMM_TRY(
        lay_out_shared<T>(params_.shared, gemm, options, grid.splits, whole_sm, blocks_each));
    FP8GEMM_TRY(size_grid(work, slots, whole_sm));
    FP8GEMM_TRY(describe_tensors(gemm));

    if ((T::kWeightsAreA ? clusters_n : clusters_m) == 1 || options.short_groups) {
      weights().policy = uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST);  // They are read once.
    }
    plan_overlap(blocks_each, options.prefetch_bytes);
    return nullptr;
  }

  Error launch(Gemm const& given, void* workspace, cudaStream_t stream) const {
    Gemm gemm = T::orient(given);
    FP8GEMM_TRY(Tokens::prepare(gemm, workspace, {stream, dependent_launch_}));
    Tokens::use_workspace(gemm, workspace);
    ParamsOf<T> params = params_;
    params.gemm = gemm;
    FP8GEMM_TRY(aim(params.maps_a, params.a, gemm.a.data));
    FP8GEMM_TRY(aim(params.maps_b, params.b, gemm.b.data));
    if constexpr (T::kGated) {
      FP8GEMM_TRY(aim(params.maps_up, T::kTransposed ? params.a : params.b, gemm.gate.up.data));
    }
    if (params.shared.staging_slots != 0) FP8GEMM_TRY(set_address(params.map_out, gemm.out.data));
    cudaLaunchAttribute attributes[2];
    cudaLaunchConfig_t config = launch_config(params.grid.clusters, attributes);
    config.stream = stream;
    return describe(cudaLaunchKernelEx(&config, kKernel, params));
  }

 private:
  using T = Traits<Spec, Policy>;
  using Tokens = typename T::template Tokens<T>;
  static constexpr auto kKernel = gemm_kernel<T>;

  int cluster_size() const {
    return params_.grid.cluster_m * params_.grid.cluster_n * params_.grid.splits;
  }

  Feed& weights() { return T::kWeightsAreA ? params_.a : params_.b; }

  void shape_groups(int even_clusters, int band_width) {
    Grid const& grid = params_.grid;
    params_.groups.cluster_rows =
        T::kRaggedM ? T::kTileM * grid.cluster_m : T::kTileN * grid.cluster_n;
    params_.groups.even_clusters = even_clusters;
    params_.groups.band_width = std::min(band_width, INT_MAX / even_clusters);
    params_.groups.band = params_.groups.band_width * even_clusters;
  }

  // Memory idles between two kernels. The next one is released while two rings of stages are still
  // to come, so that its prefetch starts as that gap opens and fills it.
  void plan_overlap(int64_t blocks_each, int64_t gap_bytes) {
    constexpr int kRowBytes = T::kWeightSets * T::kRowBytesA;  // FP8 has the same in both operands.
    // Prefetches queue ahead of the first loads, so a narrow grid does not try to fill the gap.
    constexpr int kFewestRows = 3400;
    int const rows = params_.grid.clusters * cluster_size() * weights().slice_rows;
    bool const known = dependent_launch_ && (!T::kGrouped || params_.settled_groups);
    params_.prefetch = known ? gap_bytes / (std::max(rows, kFewestRows) * kRowBytes) : 0;
    params_.release = std::clamp<int64_t>(blocks_each - params_.shared.stages, 1, INT_MAX);
  }

  // As few clusters as finish in the fewest waves: more would only compete for memory and power.
  Error size_grid(int64_t work, int64_t slots, int whole_sm) {
    FP8GEMM_TRY(
        cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, whole_sm));
    FP8GEMM_TRY(cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                     cudaSharedmemCarveoutMaxShared));
    if (cluster_size() > 1) {
      cudaLaunchAttribute attributes[2];
      cudaLaunchConfig_t const config = launch_config(slots, attributes);
      int resident = 0;
      FP8GEMM_TRY(cudaOccupancyMaxActiveClusters(&resident, kKernel, &config));
      if (resident == 0) return kClusterTooLarge;
      slots = std::min<int64_t>(slots, resident);
    }
    params_.grid.clusters =
        T::kGrouped ? std::min(work, slots) : divide_up(work, divide_up(work, slots));
    return nullptr;
  }

  Error describe_tensors(Gemm const& gemm) {
    FP8GEMM_TRY(describe_feed<true>(params_.maps_a, gemm, gemm.a));
    FP8GEMM_TRY(describe_feed<false>(params_.maps_b, gemm, gemm.b));
    if constexpr (T::kGated) {
      FP8GEMM_TRY(describe_feed<T::kTransposed>(params_.maps_up, gemm, gemm.gate.up));
    }
    if (params_.shared.staging_slots == 0) return nullptr;
    BoxedTensor const out{Chunk<T>::kElementBytes,
                          T::kTransposed ? gemm.a.rows : gemm.b.rows,
                          T::kTransposed ? gemm.b.rows : gemm.a.rows,
                          gemm.batches,
                          T::kTransposed ? gemm.out.column_stride : gemm.out.row_stride,
                          gemm.out.batch_stride,
                          Chunk<T>::kColumns,
                          Chunk<T>::kRows};
    return encode(params_.map_out, out);
  }

  template <bool kIsA>
  Error describe_feed(OperandMaps& maps, Gemm const& gemm, Operand const& operand) {
    Grid const& grid = params_.grid;
    Feed& feed = kIsA ? params_.a : params_.b;
    int const sharers = kIsA ? grid.cluster_n : grid.cluster_m;
    int const rank_stride = kIsA ? grid.cluster_m : 1;
    constexpr int kTileRows = kIsA ? T::kResultsM : T::kTileN;
    constexpr int kRowBytes = kIsA ? T::kRowBytesA : T::kRowBytesB;
    feed.slice_rows =
        sharers > 1 ? kTileRows / sharers : std::min<int64_t>(kTileRows, operand.rows);
    feed.tile_rows = sharers * feed.slice_rows;
    feed.policy = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    for (int i = 0; i < sharers; ++i) feed.sharers |= 1 << (i * rank_stride);
    int64_t const bytes = kIsA ? gemm.k * kRowBytes / T::kTileK : Tokens::row_bytes(gemm);
    BoxedTensor tensor{1,
                       bytes,
                       operand.rows,
                       gemm.batches,
                       operand.pitch,
                       operand.batch_stride,
                       box_width(kRowBytes),
                       feed.slice_rows};
    if constexpr (T::kRaggedK) {
      tensor.batches = gemm.k / kGroupStepK;
      tensor.batch_stride = kGroupStepK;
    }
    FP8GEMM_TRY(encode(maps.whole, tensor));
    tensor.box_rows = operand.rows % feed.slice_rows;
    feed.has_edge = tensor.box_rows != 0;
    return feed.has_edge ? encode(maps.edge, tensor) : nullptr;
  }

  static Error aim(OperandMaps& maps, Feed const& feed, void const* start) {
    FP8GEMM_TRY(set_address(maps.whole, start));
    return feed.has_edge ? set_address(maps.edge, start) : nullptr;
  }

  cudaLaunchConfig_t launch_config(int clusters, cudaLaunchAttribute (&attributes)[2]) const {
    Grid const& grid = params_.grid;
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(grid.cluster_m, grid.cluster_n, clusters * grid.splits);
    config.blockDim = dim3(T::kThreads);
    config.dynamicSmemBytes = params_.shared.bytes;
    config.attrs = attributes;
    if (cluster_size() > 1) {
      cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
      cluster.id = cudaLaunchAttributeClusterDimension;
      cluster.val.clusterDim = {unsigned(grid.cluster_m), unsigned(grid.cluster_n),
                                unsigned(int(grid.splits))};
    }
    if (dependent_launch_) {
      cudaLaunchAttribute& overlap = attributes[config.numAttrs++];
      overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
      overlap.val.programmaticStreamSerializationAllowed = 1;
    }
    return config;
  }

  ParamsOf<T> params_{};
  bool dependent_launch_ = false;
};

}  // namespace fp8gemm::persistent
