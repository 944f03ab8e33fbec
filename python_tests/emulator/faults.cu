// A kernel that reverses 64 chunks through shared memory, with one mistake of the test's choosing.
#include "cuda/launch.h"
#include "cuda/reduce.h"

namespace vk::cuda {
namespace {

struct FaultParams {
  Tensor out, given;  // int32 [64, 4]
  char mistake[32];
};

VK_KERNEL(64, 1) reverse_kernel(const FaultParams p) {
  const auto makes = [&](const char* mistake) { return !strcmp(p.mistake, mistake); };
  const int me = thread_index();
  Chunk* const rows = shared_memory<Chunk>();
  Chunk* const mine = rows + me * (makes("bank conflict") ? 2 : 1);
  Chunk* const other = rows + (63 - me) * (makes("bank conflict") ? 2 : 1);
  if (!makes("unwritten")) copy_async(mine, p.given.at<uint32_t>(me), true);
  if (!makes("no commit")) commit_copies();
  if (!makes("no wait") && !makes("late wait")) wait_copies<0>();
  if (makes("early exit") && me >= 32) return;
  if (makes("warp barrier")) {
    sync_warp();
  } else if (!makes("no barrier") && !(makes("skipped barrier") && me == 7)) {
    sync_block();
  }
  if (makes("late wait")) wait_copies<0>();
  Chunk value = load(other);
  if (makes("early reuse")) store(mine, value);
  if (makes("shared overrun")) store(rows + 128, value);
  if (makes("misaligned")) value = load_pack<4>(p.given.at<uint32_t>(0, 1));
  if (makes("bare pointer")) value[0] = *p.given.at<uint32_t>(me);
  if (makes("divergent shuffle") && me % 2) value[0] = shuffle_xor(value[0], 2);
  store(reinterpret_cast<Chunk*>(p.out.at<uint32_t>(me + makes("overrun"))), value);
}

void reverse(Context& context, Tensor out, Tensor given, std::string mistake) {
  FaultParams params{out, given, {}};
  mistake.copy(params.mistake, sizeof params.mistake - 1);
  if (mistake == "host read" && given.integer(0, 0)) return;
  launch(context, reverse_kernel, 1, mistake == "many threads" ? 2048 : 64,
         mistake == "much memory" ? 100 << 10 : 128 * sizeof(Chunk), params);
}

const Export exported("reverse", reverse);

}  // namespace
}  // namespace vk::cuda
