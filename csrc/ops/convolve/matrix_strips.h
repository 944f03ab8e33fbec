// A GEMM's rows, 32 at a time, on the matrix unit. While it multiplies a strip by one panel, the vector
// units finish the sums of the panel before.
#pragma once

#include "cpu/matrix.h"
#include "ops/convolve/plan.h"

namespace vk::VK_ISA {

template <class Dot, class X, class T>
class MatrixStrips {
 public:
  static constexpr int kRows = 2 * kMatrixSide, kVectors = 2;
  static constexpr int kDeepest = 512, kStep = kMatrixSide;  // words of a slice, and of a step

  static __attribute__((noinline)) void multiply(const Plan& plan, const Item& item, int64_t index) {
    MatrixStrips(plan, item, index).run();
  }

 private:
  static constexpr int kPack = Dot::kPack, kGroupRows = 8, kGroups = kRows / kGroupRows;

  // The 16 rows of one register. Their words of step i start at first + offsets[i].
  struct Half {
    const char* first;
    int64_t stride;
    const int64_t* offsets;
  };

  // The sums of a strip and a panel, of which `done` groups are finished.
  struct Pending {
    const Epilogue<T, kGroupRows>* epilogues;
    const Vec* totals;
    Vec* partial;
    int64_t row, vector, width, done, groups;
  };

  MatrixStrips(const Plan& plan, const Item& item, int64_t index)
      : plan_(plan),
        item_(item),
        slice_(plan.windows.slice(index)),
        steps_(ceil_div(slice_.count, kStep * kPack)),
        ahead_(kRows * plan.p.stride * plan.p.x.strides[2]),
        first_(index == 0),
        last_(index + 1 == plan.windows.slices()) {
    for (int64_t i = 0; i < steps_; ++i) in_copy_[i] = i * sizeof(Vec);
    int64_t* offset = in_x_;
    for (const Run* run = slice_.runs; run < slice_.end; ++run) {
      in_place_ &= run->count % (kStep * kPack) == 0;
      for (int64_t i = 0; in_place_ && i < run->count; i += kStep * kPack)
        *offset++ = (run->offset + i) * sizeof(X);
    }
  }

  VK_INLINE void run() {
    const MatrixUnit<Dot> unit;
    const Epilogue<T, kGroupRows> blank(plan_.p);
    Epilogue<T, kGroupRows> epilogues[2][kGroups] = {{blank, blank, blank, blank},
                                                     {blank, blank, blank, blank}};
    Pixel next = plan_.grid.at(item_.first_row);
    Vec* partial = item_.sums;
    for (int64_t row = item_.first_row, turn = 0; row < item_.end_row; row += kRows, turn ^= 1) {
      const int64_t count = min(kRows, item_.end_row - row);
      const Half upper = locate(next, count, epilogues[turn], item_.spare);
      const Half lower = count <= kMatrixSide
                             ? upper
                             : locate(next, count - kMatrixSide, epilogues[turn] + kGroups / 2,
                                      item_.spare + kMatrixSide * plan_.spare_stride());
      const Vec* panel = item_.weights;
      for (int64_t v = item_.first_vector; v < item_.end_vector;
           v += plan_.width, panel += plan_.panel_size()) {
        const int64_t width = min(plan_.width, item_.end_vector - v), groups = ceil_div(count, kGroupRows);
        for (int64_t g = 0; last_ && g < groups; ++g) epilogues[turn][g].fetch(v * kLanes, width * kLanes);
        with_count<kVectors>(width, [&](auto n) { multiply_panel<n>(upper, lower, panel); });
        pending_ = {epilogues[turn], panel + steps_ * kStep * width, partial, row, v, width, 0, groups};
        if (!first_ || !last_) partial += kRows * width;
      }
    }
    while (pending_.done < pending_.groups) finish_group();
  }

  // Takes the next pixels. Their windows are copied to `spare` unless they lie evenly spaced in x.
  VK_INLINE Half locate(Pixel& next, int64_t count, Epilogue<T, kGroupRows>* epilogues, float* spare) const {
    const X* corners[kMatrixSide];
    Pixel pixels[kMatrixSide];
    const int64_t apart = plan_.p.stride * plan_.p.x.strides[2];
    bool even = in_place_ && count >= kMatrixSide;
    count = min(count, kMatrixSide);
    for (int r = 0; r < count; r += kGroupRows)
      even &= plan_.locate(next, min(kGroupRows, count - r), pixels + r, corners + r, *epilogues++);
    for (int r = 1; even && r < kMatrixSide; ++r) even = corners[r] == corners[r - 1] + apart;
    if (even) return {reinterpret_cast<const char*>(corners[0]), apart * int64_t{sizeof(X)}, in_x_};
    const int64_t stride = plan_.spare_stride();
    for (int r = 0; r < count; ++r)
      memset(plan_.windows.template gather<Dot>(spare + r * stride, slice_, pixels[r], corners[r], ahead_), 0,
             sizeof(Vec));
    return {reinterpret_cast<const char*>(spare), stride * int64_t{sizeof(float)}, in_copy_};
  }

  template <int Vectors>
  __attribute__((noinline)) void multiply_panel(const Half upper, const Half lower, const Vec* panel) {
    constexpr int64_t kStride = Vectors * sizeof(Vec);
    const Matrix<4> top;
    const Matrix<5> bottom;
    const Matrix<6> left;
    const Matrix<7> right;
    const int64_t steps = steps_;
    Matrix<0>::clear(), Matrix<1>::clear(), Matrix<2>::clear(), Matrix<3>::clear();
    for (int64_t i = 0, owed = 0; i < steps; ++i, panel += kStep * Vectors) {
      top.load(upper.first + upper.offsets[i], upper.stride);
      left.stream(panel, kStride);
      Matrix<0>::add_product(top, left, Dot{});
      if (Vectors == 2) right.stream(panel + 1, kStride), Matrix<1>::add_product(top, right, Dot{});
      bottom.load(lower.first + lower.offsets[i], lower.stride);
      Matrix<2>::add_product(bottom, left, Dot{});
      if (Vectors == 2) Matrix<3>::add_product(bottom, right, Dot{});
      for (owed += pending_.groups; owed >= steps; owed -= steps) finish_group();
    }
    Vec* const below = sums_ + kMatrixSide * Vectors;
    Matrix<0>::store(sums_, kStride), Matrix<2>::store(below, kStride);
    if (Vectors == 2) Matrix<1>::store(sums_ + 1, kStride), Matrix<3>::store(below + 1, kStride);
  }

  VK_INLINE void finish_group() {
    const int64_t group = pending_.done++, width = pending_.width, count = kGroupRows * width;
    Vec *const sums = sums_ + group * count, *const partial = pending_.partial + group * count;
    [[maybe_unused]] Levels levels[kGroupRows];
    const int64_t row = pending_.row + group * kGroupRows;
    if constexpr (kPack == 4) plan_.find_levels(levels, row, item_.end_row - row);
    for (int r = 0; kPack == 4 && r < kGroupRows; ++r)
      for (int v = 0; v < width; ++v)
        sums[r * width + v] =
            to_floats((Ints)sums[r * width + v] - (Ints)pending_.totals[v] * levels[r].zero);
    for (int64_t i = 0; !first_ && i < count; ++i) sums[i] += partial[i];
    for (int r = 0; kPack == 4 && last_ && r < kGroupRows; ++r)
      for (int v = 0; v < width; ++v) sums[r * width + v] *= levels[r].step;
    if (last_) return pending_.epilogues[group].write(sums, width, pending_.vector * kLanes);
    for (int64_t i = 0; i < count; ++i) partial[i] = sums[i];
  }

  const Plan& plan_;
  const Item& item_;
  const Slice& slice_;
  const int64_t steps_, ahead_;
  const bool first_, last_;
  bool in_place_ = true;
  int64_t in_copy_[kDeepest / kStep], in_x_[kDeepest / kStep];
  Pending pending_{};
  Vec sums_[kRows * kVectors];
};

}  // namespace vk::VK_ISA
