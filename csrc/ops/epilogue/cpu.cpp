#include "cpu/parallel.h"
#include "ops/convolve/epilogue.h"
#include "ops/epilogue/params.h"

namespace vk::VK_ISA {

void epilogue(const ConvolveParams& p) {
  constexpr int64_t kVectors = 32;
  const Grid grid{p.out.shape[0], p.out.shape[1], p.out.shape[2]};
  const int64_t channels = p.out.shape[3];
  dispatch_float(p.out.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_for(p.threads, grid.rows(), grain_for(channels), [&](int64_t begin, int64_t end, int) {
      Epilogue<T, 1> finish(p);
      Vec sums[kVectors];
      for (Pixel at = grid.at(begin); begin < end; ++begin, grid.advance(at)) {
        finish.aim(0, at);
        for (int64_t first = 0; first < channels; first += kVectors * kLanes) {
          load_row(reinterpret_cast<float*>(sums), p.x.at<T>(at.image, at.y, at.x) + first,
                   min(kVectors * kLanes, channels - first));
          finish.write(sums, kVectors, first);
        }
      }
    });
  });
}

}  // namespace vk::VK_ISA
