#include "core/binding.h"
#include "ops/box_nms/params.h"
#include "ops/box_nms/rules.h"

namespace vk {

// Class ids are only compared, so any value will do.
static void batched_nms(int threads, Tensor count, Tensor kept, Tensor boxes, Tensor scores, Tensor class_ids,
                        double iou_threshold) {
  cpu::batched_nms({threads, count.at<int64_t>(), kept.at<int64_t>(), boxes, scores, class_ids,
                    rounded_down(iou_threshold)});
}

static void detection_nms(int threads, Tensor kept_boxes, Tensor kept_scores, Tensor kept_classes,
                          Tensor kept_indices, Tensor counts, Tensor boxes, Tensor scores, Tensor class_ids,
                          double score_threshold, double iou_threshold, int64_t /* max_detections */,
                          int64_t max_candidates, bool multi_label, bool class_agnostic) {
  cpu::detection_nms({threads, kept_boxes, kept_scores, kept_classes, kept_indices, counts, boxes, scores,
                      class_ids, static_cast<float>(score_threshold), rounded_down(iou_threshold),
                      max_candidates, multi_label && scores.shape[2] > 1, class_agnostic});
}

static const Binding batched_nms_binding("batched_nms", batched_nms);
static const Binding detection_nms_binding("detection_nms", detection_nms);

}  // namespace vk
