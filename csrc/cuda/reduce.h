// Reductions in a fixed order, whose result every thread gets.
#pragma once

#include "cuda/values.h"

namespace vk::cuda {

VK_DEVICE int lane_index() { return thread_index() % 32; }
VK_DEVICE int warp_index() { return thread_index() / 32; }

struct Sum {
  template <class T>
  VK_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  VK_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  template <class T>
  VK_DEVICE T operator()(T a, T b) const {
    return max(a, b);
  }
};

struct Min {
  template <class T>
  VK_DEVICE T operator()(T a, T b) const {
    return min(a, b);
  }
};

// Over each group of `lanes` neighbours, a power of two.
template <class Op, class T>
VK_DEVICE T warp_reduce(T x, int lanes = 32) {
  VK_UNROLLED (int step = 1; step < 32; step *= 2) {
    if (step < lanes) x = Op{}(x, shuffle_xor(x, step));
  }
  return x;
}

// `scratch` is shared memory for a value of each warp, of which there are a power of two.
template <class Op, int kThreads, class T>
VK_DEVICE T block_reduce(T x, T* scratch) {
  x = warp_reduce<Op>(x);
  sync_block();
  if (lane_index() == 0) store(scratch + warp_index(), x);
  sync_block();
  return warp_reduce<Op>(load(scratch + lane_index() % (kThreads / 32)), kThreads / 32);
}

}  // namespace vk::cuda
