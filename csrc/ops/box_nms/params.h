#pragma once

#include "cpu/runtime.h"

namespace vk {

struct BatchedNmsParams {
  int threads;
  int64_t *count, *kept;  // the indices that are kept, and then -1
  Tensor boxes, scores;   // float32 [n, 4] and [n]
  Tensor class_ids;       // [n], or absent
  float iou_threshold;
};

struct DetectionNmsParams {
  int threads;
  Tensor kept_boxes, kept_scores, kept_classes, kept_indices, counts;
  Tensor boxes, scores;  // float32 [batch, n, 4], and [batch, n, classes]
  Tensor class_ids;      // [batch, n], or absent
  float score_threshold, iou_threshold;
  int64_t max_candidates;
  bool multi_label, class_agnostic;
};

VK_CPU_KERNEL(batched_nms, BatchedNmsParams)
VK_CPU_KERNEL(detection_nms, DetectionNmsParams)

}  // namespace vk
