// Each block sums its share of the words. If there are several, one more block adds their sums.
#include "cuda/launch.h"
#include "cuda/reduce.h"
#include "ops/checksum/term.h"

namespace vk::cuda {
namespace {

constexpr int kThreads = 256, kBatch = 8, kMostBlocks = 1024;

struct Params {
  uint64_t* sums;  // one for each block
  const uint8_t* data;
  int64_t bytes, batches;  // of whole, aligned words; the rest is read byte by byte
};

VK_DEVICE void store_sum(uint64_t* sums, uint64_t sum) {
  sum = block_reduce<Sum, kThreads>(sum, shared_memory<uint64_t>());
  if (thread_index() == 0) store(sums + block_index(), sum);
}

VK_KERNEL(kThreads, 4) checksum_kernel(const Params p) {
  uint64_t sum = 0;
  for (int64_t batch = block_index(); batch < p.batches; batch += block_count()) {
    const int64_t first = batch * kBatch * kThreads + thread_index();
    uint64_t words[kBatch];
    VK_UNROLLED (int i = 0; i < kBatch; ++i)
      words[i] = load(reinterpret_cast<const uint64_t*>(p.data) + first + i * kThreads);
    VK_UNROLLED (int i = 0; i < kBatch; ++i) sum += checksum_term(words[i], first + i * kThreads);
  }
  for (int64_t index = (p.batches * kBatch + block_index()) * kThreads + thread_index(); 8 * index < p.bytes;
       index += block_count() * kThreads) {
    uint64_t word = 0;
    for (int64_t at = min(8 * index + 8, p.bytes); at-- > 8 * index;) word = word << 8 | load(p.data + at);
    sum += checksum_term(word, index);
  }
  store_sum(p.sums, sum);
}

struct Totals {
  uint64_t* out;
  const uint64_t* sums;
  int count;
};

VK_KERNEL(kThreads, 4) total_kernel(const Totals p) {
  uint64_t sum = 0;
  for (int i = thread_index(); i < p.count; i += kThreads) sum += load(p.sums + i);
  store_sum(p.out, sum);
}

void checksum(Context& context, Tensor out, Tensor data) {
  constexpr int kBatchBytes = 8 * kBatch * kThreads, kShared = kThreads / 32 * sizeof(uint64_t);
  const int64_t bytes = data.shape[0], blocks = max(1, min(bytes / kBatchBytes, kMostBlocks));
  const int64_t batches = reinterpret_cast<uintptr_t>(data.data) % 8 ? 0 : bytes / kBatchBytes;
  uint64_t* const sums = blocks > 1 ? context.workspace<uint64_t>(blocks) : out.at<uint64_t>();
  if (!sums) return;
  launch(context, checksum_kernel, blocks, kThreads, kShared, {sums, data.at<uint8_t>(), bytes, batches});
  if (blocks > 1)
    launch(context, total_kernel, 1, kThreads, kShared, {out.at<uint64_t>(), sums, static_cast<int>(blocks)});
}

const Export exported("checksum", checksum);

}  // namespace
}  // namespace vk::cuda
