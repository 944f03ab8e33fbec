// One pass finds each mask's box and area. After it, a pair is read only where its boxes meet, and only if
// its areas leave the answer open. A word is a byte here.
#include "cpu/bits.h"
#include "cpu/parallel.h"
#include "ops/mask_nms/extent.h"
#include "ops/mask_nms/params.h"

namespace vk::VK_ISA {
namespace {

constexpr int kBytes = sizeof(Bits);

struct Mask {
  Box box;
  int64_t area, stride;
  const uint8_t* corner;  // of the box, in packed rows

  VK_INLINE const uint8_t* at(const Box& part) const {
    return corner + (part.top - box.top) * stride + (part.left - box.left);
  }
};

// The box of the bytes that are not 0. `columns` has room for a row in whole vectors.
Box find_box(const Tensor& masks, int64_t index, Bits* columns) {
  const int height = masks.shape[1], width = masks.shape[2];
  memset(columns, 0, round_up(width, kBytes));
  Box box{0, 0, 0, 0};
  for (int y = 0; y < height; ++y) {
    const uint8_t* row = masks.at<uint8_t>(index, y);
    Bits any{};
    for (int x = 0; x < width; x += kBytes) any |= load_bytes(row + x, width - x);
    if (!any_bit(any)) continue;
    for (int x = 0; x < width; x += kBytes) columns[x / kBytes] |= load_bytes(row + x, width - x);
    if (!box.bottom) box.top = y;
    box.bottom = y + 1;
  }
  if (!box.bottom) return box;
  const uint8_t* seen = reinterpret_cast<const uint8_t*>(columns);
  for (box.right = width; !seen[box.right - 1];) --box.right;
  while (!seen[box.left]) ++box.left;
  return box;
}

// 64 bools as bits. Counting needs no particular order of them, only the same in every mask.
VK_INLINE uint64_t pack(const uint8_t* bools, int64_t left) {
  uint64_t eights[8] = {}, bits = 0;
  left >= 64 ? memcpy(eights, bools, 64) : memcpy(eights, bools, left);
  VK_UNROLL
  for (int i = 0; i < 8; ++i) bits |= as_bools(eights[i]) << i;
  return bits;
}

void pack_box(uint8_t* to, const Tensor& masks, int64_t index, const Box& box) {
  for (int y = box.top; y < box.bottom; ++y) {
    for (int x = 8 * box.left; x < 8 * box.right; x += 64, to += 8) {
      const uint64_t bits = pack(masks.at<uint8_t>(index, y) + x, masks.shape[2] - x);
      memcpy(to, &bits, 8);
    }
  }
}

int64_t count_shared(const Mask& a, const Mask& b) {
  const Box box = a.box.within(b.box);
  const int width = box.width();
  const uint8_t *first = a.at(box), *second = b.at(box);
  Bits counts{};
  for (int y = 0; y < box.height(); ++y)
    for (int x = 0; x < width; x += kBytes)
      counts += count_ones(load_bytes(first + y * a.stride + x, width - x) &
                           load_bytes(second + y * b.stride + x, width - x));
  int64_t total = 0;
  for (int i = 0; i < kLanes; ++i) total += counts[i];
  return total;
}

// Returns how many bytes the boxes take, if they have yet to be packed.
int64_t find_boxes(const MaskNmsParams& p, Mask* masks) {
  const cpu::Buffer columns(round_up(p.masks.shape[2], kBytes) / sizeof(float), p.threads);
  const int64_t count = p.masks.shape[0], grain = grain_for(p.masks.shape[1] * p.masks.shape[2] / 8);
  parallel_for(p.threads, count, grain, [&](int64_t begin, int64_t end, int thread) {
    for (int64_t i = begin; i < end; ++i) {
      Mask& mask = masks[i];
      mask.box = find_box(p.masks, p.order[i], reinterpret_cast<Bits*>(columns.part(thread)));
      if (p.masks.dtype == DType::boolean) {
        mask.box.left = mask.box.left / 64 * 8, mask.box.right = ceil_div(mask.box.right, 64) * 8;
      } else {
        mask.corner = p.masks.at<uint8_t>(p.order[i], mask.box.top) + mask.box.left;
        mask.stride = p.masks.strides[1];
        mask.area = count_shared(mask, mask);  // while it is in the cache
      }
    }
  });
  int64_t bytes = 0;
  for (int64_t i = 0; p.masks.dtype == DType::boolean && i < count; ++i) bytes += masks[i].box.words();
  return bytes;
}

void pack_boxes(const MaskNmsParams& p, Mask* masks, uint8_t* memory, int64_t bytes) {
  const int64_t count = p.masks.shape[0];
  for (int64_t i = 0, offset = 0; i < count; offset += masks[i++].box.words())
    masks[i].corner = memory + offset, masks[i].stride = masks[i].box.width();
  parallel_for(p.threads, count, grain_for(bytes / count), [&](int64_t begin, int64_t end, int) {
    for (int64_t i = begin; i < end; ++i) {
      pack_box(memory + (masks[i].corner - memory), p.masks, p.order[i], masks[i].box);
      masks[i].area = count_shared(masks[i], masks[i]);
    }
  });
}

}  // namespace

void mask_nms(const MaskNmsParams& p) {
  const int64_t count = p.masks.shape[0];
  const cpu::Buffer described(count * sizeof(Mask) / sizeof(float)), listed(count);
  Mask* const masks = reinterpret_cast<Mask*>(described.part());
  int* const rivals = reinterpret_cast<int*>(listed.part());
  const int64_t bytes = find_boxes(p, masks);
  const cpu::Buffer packed(bytes / sizeof(float));
  if (p.masks.dtype == DType::boolean) pack_boxes(p, masks, reinterpret_cast<uint8_t*>(packed.part()), bytes);
  memset(p.kept, true, count);
  for (int64_t i = 0; i < count; ++i) {
    if (!p.kept[i]) continue;
    const Mask& best = masks[i];
    int64_t rival_count = 0;
    for (int64_t j = i + 1; j < count; ++j) {
      const int64_t room = int64_t{8} * best.box.within(masks[j].box).words();
      if (p.kept[j] && may_overlap(room, best.area, masks[j].area, p.threshold)) rivals[rival_count++] = j;
    }
    parallel_for(
        p.threads, rival_count, grain_for(best.box.words() / 8), [&](int64_t begin, int64_t end, int) {
          for (int64_t r = begin; r < end; ++r) {
            const Mask& rival = masks[rivals[r]];
            p.kept[rivals[r]] = !overlaps(count_shared(best, rival), best.area, rival.area, p.threshold);
          }
        });
  }
}

}  // namespace vk::VK_ISA
