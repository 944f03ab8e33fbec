// Ranks the scores of one image that pass the threshold.
#pragma once

#include "ops/box_nms/cpu_greedy.h"
#include "ops/box_nms/params.h"

namespace vk::VK_ISA {

// The index in a key is of a box; or with several labels, of a score in the image.
template <class T>
class Candidates {
 public:
  static constexpr int kMostParts = 16;

  // How many keys there must be room for, twice over.
  static int64_t room_for(const DetectionNmsParams& p, int parts) {
    return p.multi_label ? parts * part_room(p, parts, p.max_candidates) : p.scores.shape[1];
  }

  Candidates(const DetectionNmsParams& p, int64_t image, int parts, Arena& arena)
      : p_(p),
        image_(image),
        classes_(p.scores.shape[2]),
        parts_(parts),
        keys_(arena.take<Key>(room_for(p, parts))),
        spare_(arena.take<Key>(room_for(p, parts))) {}

  // Ranks the best `wanted`, or all if there are fewer, and returns how many that is.
  int64_t rank(int64_t wanted) {
    if (wanted > ranked_ && !complete_)
      p_.multi_label ? rank_scores(min(4 * wanted, p_.max_candidates)) : rank_boxes();
    return min(wanted, ranked_);
  }

  int64_t box(int64_t place) const {
    return p_.multi_label ? index_of(keys_[place]) / static_cast<uint32_t>(classes_) : index_of(keys_[place]);
  }

  float score(int64_t place) const { return score_of(keys_[place]); }

  int64_t label(int64_t place) const {
    if (p_.multi_label) return index_of(keys_[place]) % static_cast<uint32_t>(classes_);
    if (p_.class_ids.ndim) return p_.class_ids.integer(image_, box(place));
    const T* const row = row_of(box(place));
    const Vec best = splat(score(place));
    for (int64_t i = 0; i < classes_; i += kLanes) {
      const Ints equal = scores_at(row, i) == best;
      if (const uint32_t bits = greater_bits(equal ? splat(1) : Vec{}, Vec{})) return i + __builtin_ctz(bits);
    }
    return 0;
  }

 private:
  static int64_t part_room(const DetectionNmsParams& p, int parts, int64_t wanted) {
    return min(2 * wanted + 1024, ceil_div(p.scores.shape[1], parts) * p.scores.shape[2]) + kLanes;
  }

  const T* row_of(int64_t box) const { return p_.scores.template at<T>(image_, box); }

  VK_INLINE Vec scores_at(const T* row, int64_t i) const {
    return keep_first(load(row + i, classes_ - i), classes_ - i, -kInfinity);
  }

  // NaN is passed over.
  VK_INLINE float best_of(const T* row) const {
    if (classes_ == 1) return load(row, 1)[0];
    Vec even = splat(-kInfinity), odd = even;
    int64_t i = 0;
    for (; i + 2 * kLanes <= classes_; i += 2 * kLanes)
      even = maximum(load(row + i), even), odd = maximum(load(row + i + kLanes), odd);
    for (; i < classes_; i += kLanes) even = maximum(scores_at(row, i), even);
    return max_all(maximum(even, odd))[0];
  }

  void rank_boxes() {
    const int64_t boxes = p_.scores.shape[1];
    const int threads = parts_ > 1 ? p_.threads : 1;
    exact_parallel_for(threads, boxes, grain_for(classes_), [&](int64_t begin, int64_t end, int) {
      for (int64_t i = begin; i < end; ++i) {
        const float best = best_of(row_of(i));
        const bool named = !p_.class_ids.ndim || p_.class_ids.integer(image_, i) >= 0;
        keys_[i] = named && best > p_.score_threshold ? key_of(best, i) : kNoKey;
      }
    });
    int64_t count = 0;
    for (int64_t i = 0; i < boxes; ++i) {
      const Key key = keys_[i];
      keys_[count] = key, count += key != kNoKey;
    }
    sort_keys(keys_, spare_, count);
    ranked_ = count, complete_ = true;
  }

  // Lists at least the best `wanted` scores of some boxes. Whenever the list is full, the worse half goes
  // and the bar rises, so most scores are only compared. A later score that ties with the bar has lost.
  int64_t collect(int64_t begin, int64_t end, int64_t wanted, Key* keys, Key* spare, int64_t room) const {
    Vec bar = splat(p_.score_threshold);
    int64_t count = 0;
    for (int64_t box = begin; box < end; ++box) {
      const T* const row = row_of(box);
      const auto take = [&](int64_t i, Vec scores) {
        uint32_t bits = greater_bits(scores, bar);
        if (__builtin_expect(!bits, 1)) return;
        for (; bits; bits &= bits - 1) {
          const int lane = __builtin_ctz(bits);
          keys[count++] = key_of(scores[lane], box * classes_ + i + lane);
        }
        if (count + kLanes <= room) return;
        sort_keys(keys, spare, count);
        count = wanted, bar = splat(score_of(keys[wanted - 1]));
      };
      const int64_t whole = classes_ / kLanes * kLanes;
      for (int64_t i = 0; i < whole; i += kLanes) take(i, load(row + i));
      if (whole < classes_) take(whole, scores_at(row, whole));
    }
    return count;
  }

  void rank_scores(int64_t wanted) {
    const int64_t boxes = p_.scores.shape[1], share = ceil_div(boxes, parts_);
    const int64_t room = part_room(p_, parts_, wanted);
    int64_t counts[kMostParts], total = 0;
    exact_parallel_for(parts_ > 1 ? p_.threads : 1, parts_, 1, [&](int64_t begin, int64_t end, int) {
      for (int64_t i = begin; i < end; ++i)
        counts[i] = collect(i * share, min(boxes, (i + 1) * share), wanted, keys_ + i * room,
                            spare_ + i * room, room);
    });
    for (int i = 0; i < parts_; total += counts[i++])
      memmove(keys_ + total, keys_ + i * room, counts[i] * sizeof(Key));
    sort_keys(keys_, spare_, total);
    ranked_ = min(total, wanted), complete_ = total < wanted;
  }

  const DetectionNmsParams& p_;
  int64_t image_, classes_;
  int parts_;
  Key *keys_, *spare_;
  int64_t ranked_ = 0;
  bool complete_ = false;
};

}  // namespace vk::VK_ISA
