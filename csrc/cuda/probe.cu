// Not an op: runs each wrapper of hardware.h on given words, so that a card can be compared with the
// emulator.
#include "cuda/launch.h"
#include "cuda/reduce.h"

namespace vk::cuda {
namespace {

constexpr int kWords = 12;

enum class Wrapper { shuffles, conversions, exp2, matrices, copies, mma_float16, mma_bfloat16 };

struct ProbeParams {
  Tensor out, given;  // int32 [32, kWords]: a row for each lane
  Wrapper wrapper;
};

template <class T>
VK_DEVICE void multiply(uint32_t (&out)[kWords], const uint32_t (&in)[kWords]) {
  float c[4] = {float_of(in[6]), float_of(in[7]), float_of(in[8]), float_of(in[9])};
  mma<T>(c, {in[0], in[1], in[2], in[3]}, in[4], in[5]);
  VK_UNROLLED (int i = 0; i < 4; ++i) out[i] = bits_of(c[i]);
}

VK_KERNEL(32, 1) probe_kernel(const ProbeParams p) {
  const int lane = lane_index();
  uint32_t in[kWords], out[kWords] = {};
  VK_UNROLLED (int i = 0; i < kWords; ++i) in[i] = load(p.given.at<uint32_t>(lane, i));
  Chunk* const rows = shared_memory<Chunk>();
  if (p.wrapper == Wrapper::shuffles) {
    out[0] = shuffle(in[0], in[1] % 32);
    out[1] = shuffle_xor(in[0], 5);
    out[2] = ballot(in[0] & 1);
    out[3] = count_ones(in[0]);
    out[4] = leading_zeros(uint64_t{in[0]} >> lane);
  } else if (p.wrapper == Wrapper::conversions) {
    out[0] = round_pair<Half>(float_of(in[0]), float_of(in[1]));
    out[1] = round_pair<BFloat16>(float_of(in[0]), float_of(in[1]));
    out[2] = bits_of(widen(Half{static_cast<uint16_t>(out[0])}));
  } else if (p.wrapper == Wrapper::exp2) {
    VK_UNROLLED (int i = 0; i < kWords; ++i) out[i] = bits_of(fast_exp2(float_of(in[i])));
  } else if (p.wrapper == Wrapper::matrices) {
    store(rows + lane, {in[0], in[1], in[2], in[3]});
    sync_warp();
    uint32_t straight[4], transposed[4];
    load_matrices<false>(straight, rows + lane);
    load_matrices<true>(transposed, rows + lane);
    VK_UNROLLED (int i = 0; i < 4; ++i) out[i] = straight[i], out[4 + i] = transposed[i];
  } else if (p.wrapper == Wrapper::copies) {
    store(rows + lane, {1, 2, 3, 4});
    copy_async(rows + lane, p.given.at<uint32_t>(lane), lane % 3);
    commit_copies();
    commit_copies();
    wait_copies<1>();
    sync_warp();
    const Chunk other = load(rows + 31 - lane);
    VK_UNROLLED (int i = 0; i < 4; ++i) out[i] = other[i];
  } else if (p.wrapper == Wrapper::mma_float16) {
    multiply<Half>(out, in);
  } else {
    multiply<BFloat16>(out, in);
  }
  VK_UNROLLED (int i = 0; i < kWords; ++i) store(p.out.at<uint32_t>(lane, i), out[i]);
}

void probe(Context& context, Tensor out, Tensor given, int64_t wrapper) {
  for (const Tensor& x : {out, given})
    if (x.dtype != DType::int32 || x.ndim != 2 || x.shape[0] != 32 || x.shape[1] != kWords ||
        !is_aligned(x, 4))
      fail("probe takes aligned int32 [32, ", kWords, "]");
  launch(context, probe_kernel, 1, 32, 32 * sizeof(Chunk), {out, given, static_cast<Wrapper>(wrapper)});
}

const Export exported("probe", probe);

}  // namespace
}  // namespace vk::cuda
