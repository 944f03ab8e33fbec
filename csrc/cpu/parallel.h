// Threads. Loaded after torch, OpenMP here is torch's own pool.
#pragma once

#if defined(_OPENMP)
#include <omp.h>
#endif

#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace vk::VK_ISA {

// Small softmax weights underflow all the time, and x86 takes a slow path for each subnormal.
struct FlushSubnormals {
#if defined(__x86_64__)
  const unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

// Calls body(begin, end, thread) for runs that cover [0, count). The body must not throw.
//
// A thread starts on a share of its own, so that it finds what it wrote in the last op in its cache and reads
// memory in long streams. Then it helps with the others'. Runs shrink, but not below `grain` items.
template <class Body>
void parallel_for(int threads, int64_t count, int64_t grain, Body body) {
  constexpr int kMostShares = 64;
  struct alignas(64) Share {
    int64_t next, end;
  } shares[kMostShares];
  grain = max(grain, 1);
  cpu::note_tasks(ceil_div(count, grain));
  const int64_t used = max(1, min(min(threads, kMostShares), count / grain));
  for (int64_t i = 0; i < used; ++i) shares[i] = {count * i / used, count * (i + 1) / used};
  const auto work = [&](int thread) {
    [[maybe_unused]] const FlushSubnormals flush;
    for (int64_t i = 0; i < used; ++i) {
      Share& share = shares[(thread + i) % used];
      int64_t begin = __atomic_load_n(&share.next, __ATOMIC_RELAXED);
      while (begin < share.end) {
        const int64_t end = min(share.end, begin + max(grain, (share.end - begin) / 3));
        if (!__atomic_compare_exchange_n(&share.next, &begin, end, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
          continue;
        body(begin, end, thread);
        begin = end;
      }
    }
  };
#if defined(_OPENMP)
  if (threads > 1 && count > grain) {
    // Always the whole team: OpenMP would end the threads that a smaller one leaves out.
#pragma omp parallel num_threads(threads)
    work(omp_get_thread_num());
    return;
  }
#endif
  work(0);
}

// The grain at which a run of light items, of so many elements each, outweighs waking a thread.
VK_INLINE int64_t grain_for(int64_t elements) { return ceil_div(16384, max(elements, 1)); }

}  // namespace vk::VK_ISA
