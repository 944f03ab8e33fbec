#include "cpu/memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <mutex>
#include <new>

namespace vk::cpu {
namespace {

constexpr std::align_val_t kCacheLine{64};
constexpr int64_t kHugePage = 2 << 20, kMostKeptBytes = 192 << 20, kMostKept = 32;
#if defined(__SANITIZE_ADDRESS__)
constexpr int64_t kLarge = INT64_MAX;  // the sanitizer sees only into the heap
#else
constexpr int64_t kLarge = 256 << 10;
#endif

std::mutex mutex;
Block kept[kMostKept];  // oldest first
int64_t kept_count = 0, kept_bytes = 0;

// A fork must not copy the mutex while another thread holds it.
const int fork_handlers =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });

Block take(int64_t index) {
  const Block block = kept[index];
  for (--kept_count; index < kept_count; ++index) kept[index] = kept[index + 1];
  kept_bytes -= block.bytes;
  return block;
}

void unmap(Block block) { munmap(block.data, block.bytes); }

// Of the huge pages that lie wholly inside.
void advise(Block block, int advice) {
  const int64_t first = reinterpret_cast<intptr_t>(block.data), begin = round_up(first, kHugePage);
  const int64_t end = (first + block.bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, advice);
}

void prefer_huge_pages([[maybe_unused]] Block block) {
#if defined(MADV_HUGEPAGE)
  advise(block, MADV_HUGEPAGE);
#endif
}

Block map(int64_t bytes) {
  void* const mapped =
      mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  const int64_t skipped = -reinterpret_cast<intptr_t>(mapped) & (kHugePage - 1);
  const Block block{static_cast<char*>(mapped) + skipped, bytes};
  if (skipped) unmap({mapped, skipped});
  unmap({static_cast<char*>(block.data) + bytes, kHugePage - skipped});
  prefer_huge_pages(block);
  return block;
}

}  // namespace

int64_t bytes_of(const Tensor& tensor) {
  int64_t bytes = tensor.element_size();
  for (int axis = 0; axis < tensor.ndim; ++axis) bytes *= tensor.shape[axis];
  return bytes;
}

Block allocate(int64_t bytes) {
  if (bytes < kLarge) return {::operator new(bytes, kCacheLine), bytes};
  bytes = round_up(bytes, kLarge);
  {
    const std::lock_guard lock(mutex);
    // The newest that fits closely is the likeliest to be in a cache.
    for (int64_t i = kept_count; i--;)
      if (bytes <= kept[i].bytes && kept[i].bytes <= bytes + bytes / 3) return take(i);
  }
  return map(bytes);
}

void recycle(Block block) {
  if (block.bytes < kLarge) return ::operator delete(block.data, kCacheLine);
  if (block.bytes > kMostKeptBytes) return unmap(block);
  const std::lock_guard lock(mutex);
  while (kept_count == kMostKept || kept_bytes + block.bytes > kMostKeptBytes) unmap(take(0));
  kept[kept_count++] = block;
  kept_bytes += block.bytes;
}

void release_memory() {
  const std::lock_guard lock(mutex);
  while (kept_count) unmap(take(0));
}

void prefer_huge_pages(const Tensor& tensor) { prefer_huge_pages(Block{tensor.data, bytes_of(tensor)}); }

void discard(const Tensor& tensor) { advise({tensor.data, bytes_of(tensor)}, MADV_DONTNEED); }

Buffer::Buffer(int64_t floats, int64_t parts)
    : stride_(round_up(floats, 16)), block_(allocate(stride_ * parts * sizeof(float))) {}

Buffer::~Buffer() { recycle(block_); }

}  // namespace vk::cpu
