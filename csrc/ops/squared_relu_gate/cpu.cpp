#include "cpu/parallel.h"
#include "ops/squared_relu_gate/params.h"

namespace vk::VK_ISA {
namespace {

template <int First>
struct EveryOther {
  static constexpr int from(int i) { return 2 * i + First; }
};

}  // namespace

void squared_relu_gate(const SquaredReluGateParams& p) {
  dispatch_float(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t n = p.out.shape[1];
    parallel_for(p.threads, p.x.shape[0], grain_for(n), [&](int64_t begin, int64_t end, int) {
      for (int64_t r = begin; r < end; ++r) {
        const T* x = p.x.at<T>(r);
        T* out = p.out.at<T>(r);
        for_vectors(n, [=](int64_t i, auto left) {
          const Vec low = load(x + 2 * i, 2 * left);
          const Vec high = 2 * left > kLanes ? load(x + 2 * i + kLanes, 2 * left - kLanes) : Vec{};
          const Vec gate = maximum(Vec{}, shuffle<EveryOther<0>>(low, high));
          store(out + i, gate * gate * shuffle<EveryOther<1>>(low, high), left);
        });
      }
    });
  });
}

}  // namespace vk::VK_ISA
