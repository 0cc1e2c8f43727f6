// The reducer: adds up the pieces of a split K through the cluster's shared memory.
//
// Each math warp's rows have one owner among the blocks of the split. The others send it their
// sums, and it adds them in the order of their rank, so the result is the same on every run.
#pragma once

#include "gemm/persistent/pipeline.cuh"

namespace fp8gemm::persistent {

template <class T>
class Reducer {
 public:
  static constexpr int kQuads =
      T::kFragments * T::kColumnGroups;  // Groups of four sums in a thread.
  static constexpr int kMessageBytes = kQuads * kWarpThreads * sizeof(float4);

  static constexpr int kFolded = T::kTeamWarps - T::kRowWarps;  // Warps that pass their sums on.

  static constexpr int shared_bytes(int splits) {
    int const owned_warps = (T::kRowWarps + splits - 1) / splits;
    return (kFolded + owned_warps * (splits - 1)) * kMessageBytes;
  }

  CUTLASS_DEVICE Reducer(Grid const& grid, Shared<T> shared, int warp)
      : grid_(grid), shared_(shared), warp_(warp) {}

  // Returns whether this warp now holds the complete sums.
  CUTLASS_DEVICE bool reduce(typename T::Accumulators& sums, bool more_tiles) {
    if (kFolded != 0 && !fold(sums, more_tiles)) return false;
    if (T::kPingpong || __builtin_expect(grid_.splits == 1, true)) return true;
    Seat const seat = Seat::mine(grid_);
    Seat const owner{seat.m, seat.n, grid_.splits.rem(warp_)};
    if (seat.split == owner.split) {
      receive(sums, seat, more_tiles);
    } else {
      send(sums, owner.rank(grid_), seat.split - (seat.split > owner.split));
    }
    phase_ ^= 1;
    return seat.split == owner.split;
  }

 private:
  // A wide store fixes which sums sit in even registers and which in odd ones. Swapping neighbours
  // puts each sum in the other register bank from its scratch value, so promotion runs at full
  // rate.
  static constexpr int kSwap = T::kScratchFragments != 0;

  CUTLASS_DEVICE static float4 pack(float const* sum) {
    return {sum[0 ^ kSwap], sum[1 ^ kSwap], sum[2 ^ kSwap], sum[3 ^ kSwap]};
  }

  CUTLASS_DEVICE float4* message(int sender) const {
    return buffer(kFolded + grid_.splits.div(warp_) * (grid_.splits - 1) + sender);
  }

  CUTLASS_DEVICE float4* buffer(int index) const {
    return shared_.partials() + index * kQuads * kWarpThreads + lane_index();
  }

  CUTLASS_DEVICE static void add(typename T::Accumulators& sums, float4 const* source) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      float4 const part = source[quad * kWarpThreads];
      float* const sum = quad_of(sums, quad);
      sum[0 ^ kSwap] += part.x, sum[1 ^ kSwap] += part.y;
      sum[2 ^ kSwap] += part.z, sum[3 ^ kSwap] += part.w;
    }
  }

  // Where two warps of a block have the same rows, the first takes the second's sums.
  CUTLASS_DEVICE bool fold(typename T::Accumulators& sums, bool more_tiles) const {
    int const pair = unsigned(warp_) % T::kRowWarps;
    bool const takes = warp_ == pair;
    auto meet = [&] { sync_named<2 * kWarpThreads>(pair); };
#pragma unroll
    for (int quad = 0; quad < kQuads && !takes; ++quad) {
      buffer(pair)[quad * kWarpThreads] = pack(quad_of(sums, quad));
    }
    meet();
    if (takes) add(sums, buffer(pair));
    if (more_tiles) meet();
    return takes;
  }

  CUTLASS_DEVICE void send(typename T::Accumulators const& sums, int owner_rank, int sender) const {
    Control<T>& control = shared_.control();
    uint32_t const target = ptx::in_block(owner_rank, ptx::shared_address(message(sender)));
    uint32_t const full = ptx::in_block(owner_rank, control.partials_full[warp_].address());
    control.partials_empty[warp_].template wait<Scope::kCluster>(phase_ ^ 1);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      ptx::store_remote(target + quad * kWarpThreads * sizeof(float4), pack(quad_of(sums, quad)),
                        full);
    }
  }

  CUTLASS_DEVICE void receive(typename T::Accumulators& sums, Seat seat, bool more_tiles) const {
    Control<T>& control = shared_.control();
    int const senders = grid_.splits - 1;
    if (lane_index() == 0) {
      control.partials_full[warp_].arrive_and_expect(senders * kMessageBytes);
    }
    control.partials_full[warp_].template wait<Scope::kCluster>(phase_);
#pragma unroll 1
    for (int sender = 0; sender < senders; ++sender) add(sums, message(sender));
    // After the last tile the senders may be gone, and their barriers with them.
    __syncwarp();
    Seat const other{seat.m, seat.n, lane_index()};
    bool const is_sender = other.split <= senders && other.split != seat.split;
    if (more_tiles && is_sender) {
      release_to_cluster();
      control.partials_empty[warp_].arrive_at(other.rank(grid_));
    }
  }

  template <class Sums>
  CUTLASS_DEVICE static auto* quad_of(Sums& sums, int quad) {
    return &sums[quad / T::kColumnGroups][quad % T::kColumnGroups * 4];
  }

  Grid const& grid_;
  Shared<T> shared_;
  int warp_;
  uint32_t phase_ = 0;
};

}  // namespace fp8gemm::persistent
