// Make a key for each candidate, sort the keys, suppress, and write the results. The launches depend on the
// shapes alone, so the host never waits.
#include "ops/box_nms/cuda_greedy.h"
#include "ops/box_nms/cuda_select.h"

namespace vk::cuda {
namespace {

constexpr int kThreads = 256;

struct RankParams {
  Tensor scores, class_ids;
  Keys keys;
  int* labels;  // [batch, n], unless class_ids has them
  float threshold;
  int lanes;  // for each box
  Divisor blocks;
};

VK_KERNEL(kThreads, 4) every_box_kernel(const RankParams p) {
  const int i = block_index() * kThreads + thread_index();
  if (i < p.keys.room) store(p.keys.data + i, key_of(load(p.scores.at<float>(i)), i));
}

template <class T>
VK_KERNEL(kThreads, 4) best_label_kernel(const RankParams p) {
  int image = block_index();
  const int thread = p.blocks.take(image) * kThreads + thread_index();
  const int box = thread / p.lanes, lane = thread & (p.lanes - 1);
  const int classes = box < p.keys.room ? p.scores.shape[2] : 0;
  const T* const row = p.scores.at<T>(image, box);
  float best = p.threshold;
  int label = -1;
  for (int first = lane; first < classes; first += kLoads * p.lanes) {
    Loaded<T, 1> found[kLoads];
    VK_UNROLLED (int i = 0; i < kLoads; ++i)
      found[i] = Loaded<T, 1>(row + min(first + i * p.lanes, classes - 1));
    VK_UNROLLED (int i = 0; i < kLoads; ++i)
      if (found[i][0] > best) best = found[i][0], label = min(first + i * p.lanes, classes - 1);
  }
  const Key winner = warp_reduce<Min>(label < 0 ? kNoKey : key_of(best, label), p.lanes);
  if (lane || box >= p.keys.room) return;
  const bool passes = winner != kNoKey && (p.labels || load_integer(p.class_ids, image, box) >= 0);
  store(p.keys.of(image) + box, passes ? winner >> 32 << 32 | box : kNoKey);
  if (p.labels) store(p.labels + int64_t{image} * p.keys.room + box, index_of(winner));
}

struct ResultParams {
  Source source;
  Keys kept;
  const Progress* progress;
  Tensor boxes, scores, classes, indices, counts;
  Divisor blocks;
};

VK_KERNEL(kThreads, 4) indices_kernel(const ResultParams p) {
  const int i = block_index() * kThreads + thread_index(), count = load(p.progress).after;
  if (i == 0) store(p.counts.at<int64_t>(), count);
  if (i < p.kept.room)
    store(p.indices.at<int64_t>(i), i < count ? int64_t{index_of(load(p.kept.data + i))} : -1);
}

VK_KERNEL(kThreads, 4) detections_kernel(const ResultParams p) {
  int image = block_index();
  const int i = p.blocks.take(image) * kThreads + thread_index(), count = load(p.progress + image).after;
  if (i == 0) store(p.counts.at<int64_t>(image), count);
  if (i >= p.kept.room) return;
  const Key key = i < count ? load(p.kept.of(image) + i) : key_of(0, 0);
  const Candidate found = i < count ? p.source.fetch(image, key) : Candidate{{}, -1, -1};
  store(reinterpret_cast<Corners*>(p.boxes.at<float>(image, i)), found.box);
  store(p.scores.at<float>(image, i), score_of(key));
  store(p.classes.at<int64_t>(image, i), found.label);
  store(p.indices.at<int64_t>(image, i), found.index);
}

// With a batch axis of one in front, unless it is absent.
Tensor as_batch(Tensor x) {
  if (!x.ndim) return x;
  for (int axis = x.ndim++; axis; --axis)
    x.shape[axis] = x.shape[axis - 1], x.strides[axis] = x.strides[axis - 1];
  x.shape[0] = 1, x.strides[0] = 0;
  return x;
}

void batched_nms(Context& context, Tensor count, Tensor indices, Tensor boxes, Tensor scores,
                 Tensor class_ids, double iou_threshold) {
  const int size = scores.shape[0];
  Key* const memory = context.workspace<Key>(3 * size + 1);
  if (!memory) return;
  const Keys unsorted{memory, size, nullptr}, kept{memory + 2 * size, size, nullptr};
  Progress* const progress = reinterpret_cast<Progress*>(memory + 3 * size);
  const Divisor one(1);
  const Source source{as_batch(boxes), as_batch(class_ids), one};
  const int64_t blocks = ceil_div(size, kThreads);
  launch(context, every_box_kernel, blocks, kThreads, 0,
         RankParams{scores, {}, unsorted, nullptr, 0, 1, one});
  const Keys keys = sort_keys(context, unsorted, memory + size, 1, size);
  suppress(context, {source, keys, kept, progress, rounded_down(iou_threshold), false, size, 0, one}, 1);
  launch(context, indices_kernel, max(blocks, 1), kThreads, 0,
         ResultParams{source, kept, progress, {}, {}, {}, indices, count, one});
}

// Fills `keys`, and returns each box's label.
template <class T>
Tensor rank_boxes(const Context& context, const Tensor& scores, const Tensor& class_ids, float threshold,
                  Keys keys, int* labels) {
  const int64_t batch = scores.shape[0], boxes = scores.shape[1];
  int lanes = 1;
  while (lanes < 32 && lanes * kLoads < scores.shape[2]) lanes *= 2;
  const int64_t blocks = ceil_div(boxes * lanes, kThreads);
  launch(context, best_label_kernel<T>, batch * blocks, kThreads, 0,
         RankParams{scores, class_ids, keys, class_ids.ndim ? nullptr : labels, threshold, lanes,
                    Divisor(blocks)});
  return class_ids.ndim ? class_ids : Tensor{labels, DType::int32, 2, {batch, boxes}, {boxes, 1}};
}

void detection_nms(Context& context, Tensor kept_boxes, Tensor kept_scores, Tensor kept_classes,
                   Tensor kept_indices, Tensor counts, Tensor boxes, Tensor scores, Tensor class_ids,
                   double score_threshold, double iou_threshold, int64_t max_detections,
                   int64_t max_candidates, int64_t multi_label, int64_t class_agnostic) {
  const int64_t batch = scores.shape[0], classes = scores.shape[2];
  const bool multi = multi_label && classes > 1 && scores.shape[1];
  const int64_t total = scores.shape[1] * (multi ? classes : 1);
  const int wanted = min(max_candidates, total), most = max_detections;
  const int room = multi ? min(total, wanted + slack_for(wanted)) : total;
  const int64_t ints = multi ? 1 + kBins * parts_for(total) : total;  // sizes and counts, or labels
  Search* const searches = context.workspace<Search>(ceil_div(
      batch * (sizeof(Search) + sizeof(Progress) + (2 * room + most) * sizeof(Key) + ints * sizeof(int)),
      sizeof(Search)));
  if (!searches) return;
  Progress* const progress = reinterpret_cast<Progress*>(searches + batch);
  const Keys kept{reinterpret_cast<Key*>(progress + batch), most, nullptr};
  Key* const spare = kept.data + batch * most;
  int* const rest = reinterpret_cast<int*>(spare + 2 * batch * room);
  const Keys unsorted{spare + batch * room, room, multi ? rest : nullptr};
  Source source{boxes, {}, Divisor(multi ? classes : 1)};
  dispatch_float(scores.dtype, [&](auto type) {
    using T = decltype(type);
    if (multi)
      return select_keys<T>(context, scores, score_threshold, wanted, unsorted, rest, searches, rest + batch);
    source.labels = rank_boxes<T>(context, scores, class_ids, score_threshold, unsorted, rest);
  });
  const Keys keys = sort_keys(context, unsorted, spare, batch, wanted);
  const int64_t blocks = ceil_div(most, kThreads);
  suppress(
      context,
      {source, keys, kept, progress, rounded_down(iou_threshold), class_agnostic != 0, wanted, 0, Divisor(1)},
      batch);
  launch(context, detections_kernel, batch * blocks, kThreads, 0,
         ResultParams{source, kept, progress, kept_boxes, kept_scores, kept_classes, kept_indices, counts,
                      Divisor(blocks)});
}

const Export batched_export("batched_nms", batched_nms), detection_export("detection_nms", detection_nms);

}  // namespace
}  // namespace vk::cuda
