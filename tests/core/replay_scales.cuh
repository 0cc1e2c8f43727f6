// Walks every lane's share of an sm100 mainloop's copies of block scales, on the host.
#include <cstdio>
#include <map>

namespace replay {

// Prints how many places of a stage no lane fills, and how many outside it some lane does.
template <class Copy, class StageLayout>
void walk_copy() {
  using namespace cute;
  static float memory[1 << 14];
  auto const stages = filter_zeros(make_tensor(make_smem_ptr(memory), StageLayout{}));
  int const size_of_stage = size(stages(_, _, 0));
  std::map<long, int> writes;
  for (int lane = 0; lane < size(Copy{}); ++lane) {
    auto own = Copy{}.get_slice(lane).partition_D(stages)(_, _, _, 0);
    for (int i = 0; i < size(own); ++i) ++writes[&own(i) - memory];
  }
  int inside = 0;
  for (auto const [place, count] : writes) inside += place >= 0 && place < size_of_stage;
  std::printf("%d %d\n", size_of_stage - inside, int(writes.size()) - inside);
}

template <class Spec, class Host, class Mainloop = typename Host::Parts::Mainloop>
void sm100_scales_of_a() {
  walk_copy<typename Mainloop::GmemTiledCopySFA, typename Mainloop::SmemLayoutScaleA>();
}

template <class Spec, class Host, class Mainloop = typename Host::Parts::Mainloop>
void sm100_scales_of_b() {
  walk_copy<typename Mainloop::GmemTiledCopySFB, typename Mainloop::SmemLayoutScaleB>();
}

}  // namespace replay
