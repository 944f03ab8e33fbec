#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "ops/checksum/params.h"
#include "ops/checksum/term.h"

namespace vk::VK_ISA {
namespace {

using Longs = uint64_t __attribute__((vector_size(sizeof(Vec))));
constexpr int kWords = sizeof(Longs) / 8, kStreams = 4, kAhead = 1024;  // several streams are read faster

VK_INLINE Longs product_of_halves(Longs x) {
#if defined(__AVX512F__)
  return Longs(_mm512_mul_epu32(__m512i(x), __m512i(x >> 32)));
#elif defined(__AVX2__)
  return Longs(_mm256_mul_epu32(__m256i(x), __m256i(x >> 32)));
#else
  return (x & 0xffffffff) * (x >> 32);
#endif
}

// Of the cache lines from `begin` to `end` in each stream.
uint64_t sum_lines(const char* data, int64_t stream_bytes, int64_t begin, int64_t end) {
  Longs sum{}, keys;
  for (int i = 0; i < kWords; ++i) keys[i] = (begin * kCacheLine / 8 + i + 1) * kKeyStep;
  const uint64_t stream_step = stream_bytes / 8 * kKeyStep;
  for (int64_t at = begin * kCacheLine; at < end * kCacheLine; at += kCacheLine) {
    VK_UNROLL
    for (int s = 0; s < kStreams; ++s) {
      const char* line = data + s * stream_bytes + at;
      prefetch(line + kAhead, kCacheLine);
      VK_UNROLL
      for (int i = 0; i < kCacheLine / 8; i += kWords) {
        const Longs keyed = load_raw<Longs>(line + 8 * i) ^ (keys + (s * stream_step + i * kKeyStep));
        sum += keyed + product_of_halves(keyed);
      }
    }
    keys += kCacheLine / 8 * kKeyStep;
  }
  uint64_t total = 0;
  for (int i = 0; i < kWords; ++i) total += sum[i];
  return total;
}

}  // namespace

void checksum(const ChecksumParams& p) {
  const char* data = p.data.at<char>();
  const int64_t bytes = p.data.shape[0], lines = bytes / (kStreams * kCacheLine);
  uint64_t total = 0;
  parallel_for(p.threads, lines, 1024, [&](int64_t begin, int64_t end, int) {
    __atomic_fetch_add(&total, sum_lines(data, lines * kCacheLine, begin, end), __ATOMIC_RELAXED);
  });
  for (int64_t at = lines * kStreams * kCacheLine; at < bytes; at += 8) {
    uint64_t word = 0;
    memcpy(&word, data + at, min(8, bytes - at));
    total += checksum_term(word, at / 8);
  }
  *p.out.at<uint64_t>() = total;
}

}  // namespace vk::VK_ISA
