// Radix sorts rank the boxes and part them by class. Small classes are scanned, and large ones get a tree.
#include "ops/box_nms/cpu_candidates.h"

namespace vk::VK_ISA {
namespace {

// Suppression among the best candidates does not depend on the rest. So it tries a few times as many as may
// be kept, and goes further only if too few of those survive.
template <class T>
void detect(const DetectionNmsParams& p, int64_t image, int parts, void* memory) {
  const int64_t most = p.kept_scores.shape[1];
  Arena arena(memory);
  Candidates<T> candidates(p, image, parts, arena);
  int64_t* const labels = arena.take<int64_t>(p.max_candidates);
  Greedy greedy(arena, p.max_candidates, p.iou_threshold);
  const auto box_at = [&](int64_t place) { return p.boxes.at<float>(image, candidates.box(place)); };
  int64_t count = 0, labelled = 0;
  for (int64_t wanted = 4 * most;; wanted *= 4) {
    const int64_t ranked = candidates.rank(min(wanted, p.max_candidates));
    for (; labelled < ranked; ++labelled) labels[labelled] = candidates.label(labelled);
    const bool* kept =
        greedy.run(parts > 1 ? p.threads : 1, ranked, box_at, p.class_agnostic ? nullptr : labels);
    count = 0;
    for (int64_t place = 0; place < ranked && count < most; ++place) {
      if (!kept[place]) continue;
      memcpy(p.kept_boxes.at<float>(image, count), box_at(place), sizeof(Corners));
      *p.kept_scores.at<float>(image, count) = candidates.score(place);
      *p.kept_classes.at<int64_t>(image, count) = labels[place];
      *p.kept_indices.at<int64_t>(image, count++) = candidates.box(place);
    }
    if (count == most || ranked < wanted || ranked == p.max_candidates) break;
  }
  *p.counts.at<int64_t>(image) = count;
  memset(p.kept_boxes.at<float>(image, count), 0, (most - count) * sizeof(Corners));
  memset(p.kept_scores.at<float>(image, count), 0, (most - count) * sizeof(float));
  memset(p.kept_classes.at<int64_t>(image, count), -1, (most - count) * sizeof(int64_t));
  memset(p.kept_indices.at<int64_t>(image, count), -1, (most - count) * sizeof(int64_t));
}

// Threads take whole images if there are enough, and otherwise parts of one.
template <class T>
void detect_all(const DetectionNmsParams& p) {
  const int64_t batch = p.scores.shape[0], size = p.scores.shape[1] * p.scores.shape[2];
  int parts = max(1, min(min(p.threads, Candidates<T>::kMostParts), size >> 17));
  if (2 * batch > parts) parts = 1;
  const int threads = parts == 1 && batch > 1 ? p.threads : 1;
  const int64_t words = 2 * round_up(Candidates<T>::room_for(p, parts), 8) + round_up(p.max_candidates, 8);
  const cpu::Buffer memory((words * sizeof(Key) + Greedy::bytes_for(p.max_candidates)) / sizeof(float),
                           threads);
  exact_parallel_for(threads, batch, 1, [&](int64_t begin, int64_t end, int thread) {
    for (int64_t image = begin; image < end; ++image) detect<T>(p, image, parts, memory.part(thread));
  });
}

}  // namespace

void batched_nms(const BatchedNmsParams& p) {
  const int64_t size = p.scores.shape[0];
  *p.count = 0;
  if (!size) return;
  const cpu::Buffer memory((2 * round_up(size, 8) * sizeof(Key) + Greedy::bytes_for(size)) / sizeof(float));
  Arena arena(memory.part());
  Key *const keys = arena.take<Key>(size), *const spare = arena.take<Key>(size);
  const float* const scores = p.scores.at<float>();
  for (int64_t i = 0; i < size; ++i) keys[i] = key_of(scores[i], i);
  sort_keys(keys, spare, size);
  int64_t* const classes = p.class_ids.ndim ? reinterpret_cast<int64_t*>(spare) : nullptr;
  const Tensor ids = p.class_ids, boxes = p.boxes;
  for (int64_t i = 0; classes && i < size; ++i) classes[i] = ids.integer(index_of(keys[i]));
  const auto box_at = [=](int64_t place) { return boxes.at<float>(index_of(keys[place])); };
  const bool* const kept = Greedy(arena, size, p.iou_threshold).run(p.threads, size, box_at, classes);
  int64_t count = 0;
  for (int64_t i = 0; i < size; ++i) p.kept[count] = index_of(keys[i]), count += kept[i];
  memset(p.kept + count, -1, (size - count) * sizeof(int64_t));
  *p.count = count;
}

void detection_nms(const DetectionNmsParams& given) {
  DetectionNmsParams p = given;
  p.max_candidates = min(p.max_candidates, p.scores.shape[1] * (p.multi_label ? p.scores.shape[2] : 1));
  dispatch_float(p.scores.dtype, [&](auto type) { detect_all<decltype(type)>(p); });
}

}  // namespace vk::VK_ISA
