// A group of lanes takes one head of one query. Each lane finds the corners of a sample, and then they all
// meet each sample in turn, with some channels each.
#pragma once

#include "cuda/divisor.h"
#include "cuda/launch.h"
#include "cuda/reduce.h"
#include "ops/deformable_attention/level.h"

namespace vk::cuda {

constexpr int kSampleThreads = 128;

struct Sampler {
  // A lane takes `width` channels at a time.
  Sampler(const Tensor& value, const Tensor& shapes, const Tensor& locations, const Tensor& weights,
          int width)
      : value(in_bytes(value)),
        shapes(shapes),
        locations(in_bytes(locations)),
        weights(in_bytes(weights)),
        queries(weights.shape[1]),
        heads(weights.shape[2]),
        points(weights.shape[3] / shapes.shape[0]),
        samples(weights.shape[3]),
        dim(value.shape[3]),
        items(weights.shape[0] * weights.shape[1] * weights.shape[2]) {
    if (items > INT32_MAX) fail("batch x queries x heads must be below 2^31 on a GPU; split the batch");
    while (lanes() < 32 && lanes() * width < dim) ++lane_bits;
  }

  VK_ANYWHERE int lanes() const { return 1 << lane_bits; }
  int64_t blocks() const { return ceil_div(items, kSampleThreads >> lane_bits); }

  Tensor value, shapes, locations, weights;  // in bytes, but for the shapes
  Divisor queries, heads, points;
  int samples, dim, lane_bits = 2;
  int64_t items;
};

// Corner c lies c % 2 to the right of the first, and c / 2 below it.
struct Corners {
  Pack<int, 4> keys = {{-1, -1, -1, -1}};  // -1 outside
  float right = 0, down = 0;               // from the first corner, in [0, 1); NaN for a NaN
  float weight = 0, height = 0, width = 0;

  VK_DEVICE float share(int c) const { return (c % 2 ? right : 1 - right) * (c / 2 ? down : 1 - down); }
};

class SampleGroup {
 public:
  struct Shared {
    Pack<int, 4> levels[kMostLevels], keys[kSampleThreads];
    Pack<float, 4> weights[kSampleThreads];
  };

  // The whole block checks the levels. Groups past the end repeat the last item, and are not `real`.
  VK_DEVICE explicit SampleGroup(const Sampler& s) : lane(thread_index() & (s.lanes() - 1)), s_(s) {
    const int64_t item = (int64_t{block_index()} * kSampleThreads + thread_index()) >> s.lane_bits;
    real = item < s.items;
    image = min(item, s.items - 1);
    head = s.heads.take(image);
    query = s.queries.take(image);
    if (const int mine = thread_index(); mine < s.shapes.shape[0]) {
      Pack<int, 4> level = {};
      int64_t keys = 0;
      bool allowed = true;
      for (int i = 0; i < s.shapes.shape[0]; ++i) {
        const int64_t height = load_integer(s.shapes, i, 0), width = load_integer(s.shapes, i, 1);
        allowed = allowed && Level::allows(height) && Level::allows(width);
        if (i == mine) level = {{int(height), int(width), int(keys), 1}};
        if (allowed) keys += height * width;
      }
      store(shared().levels + mine, allowed && keys == s.value.shape[1] ? level : Pack<int, 4>{});
    }
    sync_block();
    spoiled = !load(shared().levels)[3];
  }

  // With bad levels, all lie outside.
  VK_DEVICE Corners corners(int sample) const {
    Corners found;
    if (sample >= s_.samples) return found;
    const char* const row = row_at(s_.locations, image, query, head);
    const float x = load_float(row, s_.locations.dtype, 2 * sample);
    const float y = load_float(row, s_.locations.dtype, 2 * sample + 1);
    found.weight = load_float(row_at(s_.weights, image, query, head), s_.weights.dtype, sample);
    const Pack<int, 4> level = load(shared().levels + s_.points.quotient(sample));
    const unsigned height = level[0], width = level[1];
    found.height = height, found.width = width;
    const unsigned left = first_pixel(x, width, found.right), top = first_pixel(y, height, found.down);
    VK_UNROLLED (int c = 0; c < 4; ++c) {
      const unsigned column = left + c % 2, line = top + c / 2;
      if (column < width && line < height) found.keys[c] = level[2] + line * width + column;
    }
    return found;
  }

  // Each lane offers a sample's corners. Calls body(the lane that did, keys, weights) for the first `count`.
  template <class Body>
  VK_DEVICE void exchange(const Corners& mine, int count, Body body) const {
    Pack<float, 4> weights;
    VK_UNROLLED (int c = 0; c < 4; ++c) weights[c] = mine.share(c) * mine.weight;
    sync_warp();
    store(shared().keys + thread_index(), mine.keys);
    store(shared().weights + thread_index(), weights);
    sync_warp();
    const int first = thread_index() - lane;
#pragma unroll 2
    for (int i = 0; i < min(count, s_.lanes()); ++i)
      body(i, load(shared().keys + first + i), load(shared().weights + first + i));
  }

  // N channels of a corner's values, or zeros outside the map or the head.
  template <class T, int N>
  VK_DEVICE Loaded<T, N> values(int key, int channel) const {
    const T* const row = reinterpret_cast<const T*>(row_at(s_.value, image, max(key, 0), head));
    return {row + channel, key >= 0 && channel < s_.dim};
  }

  int lane, image, query, head;
  bool real, spoiled;

 private:
  VK_DEVICE static Shared& shared() { return *shared_memory<Shared>(); }

  // Whatever lies far outside, or is NaN, is moved to just outside.
  VK_DEVICE static int first_pixel(float location, float side, float& fraction) {
    const float place = location * side - 0.5f, near = fminf(fmaxf(place, -2), side), pixel = floorf(near);
    fraction = place == place ? near - pixel : place;
    return pixel;
  }

  const Sampler& s_;
};

}  // namespace vk::cuda
