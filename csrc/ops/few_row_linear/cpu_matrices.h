// A GEMV of a few rows on the matrix unit. The weight is the left operand, 16 outputs at a time and as
// it is stored, and the rows of x are the columns on the right.
#pragma once

#include "cpu/matrix.h"
#include "ops/few_row_linear/cpu_streams.h"

namespace vk::VK_ISA {

// Each row is a column. They are kept as [group of 16 columns][word][column].
template <class Rows, class X, class W, class T>
class MatrixLinear {
 public:
  // It reads whole matrices of the weight. Up to three rows, vectors keep up with the memory and start
  // sooner.
  static bool suits(const FewRowLinearParams& p) {
    return p.x.shape[0] > 3 && p.x.shape[1] % (kMatrixSide * Rows::kPack) == 0 &&
           p.weight.shape[0] >= kMatrixSide;
  }

  explicit MatrixLinear(const FewRowLinearParams& p)
      : p_(p),
        steps_(p.x.shape[1] / (kMatrixSide * Rows::kPack)),
        groups_(ceil_div(p.x.shape[0], kMatrixSide)),
        rows_((1 + steps_) * kLanes, p.x.shape[0]),
        columns_(steps_ * kMatrixSide * kLanes, groups_) {
    for (int64_t r = 0; r < p.x.shape[0]; ++r) Rows::pack(row(r) + 1, steps_, p.x.at<X>(r), p.x.shape[1]);
    for (int64_t group = 0; group < groups_; ++group) {
      for (int64_t step = 0; step < steps_; ++step) {
        Vec tile[kLanes];
        VK_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          const int64_t r = group * kMatrixSide + i;
          tile[i] = r < p.x.shape[0] ? row(r)[1 + step] : Vec{};
        }
        transpose(tile);
        memcpy(columns_.part(group) + step * kMatrixSide * kLanes, tile, sizeof tile);
      }
    }
  }

  // The last block overlaps the one before, and writes the same values there.
  void run() const {
    const int64_t outputs = p_.weight.shape[0];
    parallel_for(p_.threads, ceil_div(outputs, kMatrixSide), grain_for(kMatrixSide * p_.x.shape[1]),
                 [&](int64_t begin, int64_t end, int) {
                   const MatrixUnit<Rows> unit;
                   for (int64_t block = begin; block < end; ++block)
                     for (int64_t group = 0; group < groups_; ++group)
                       compute(min(block * kMatrixSide, outputs - kMatrixSide), group);
                 });
  }

 private:
  static constexpr int kStreams = 4, kShare = kMatrixSide / kStreams;  // in which the next block is fetched

  VK_INLINE Vec* row(int64_t r) const { return reinterpret_cast<Vec*>(rows_.part(r)); }

  void compute(int64_t first, int64_t group) const {
    const int64_t steps = steps_, stride = p_.weight.strides[0] * sizeof(W);
    const char* const weights = reinterpret_cast<const char*>(p_.weight.at<W>(first));
    const float* const columns = columns_.part(group);
    Matrix<0>::clear();
    for (int64_t step = 0; step < steps; ++step) {
      for (int s = 0; !group && s < kStreams; ++s)
        prefetch(weights + (kMatrixSide + s * kShare) * stride + step * kShare * sizeof(Vec),
                 kShare * sizeof(Vec));
      Matrix<1>::stream(weights + step * sizeof(Vec), stride);
      Matrix<2>::load(columns + step * kMatrixSide * kLanes, sizeof(Vec));
      Matrix<0>::add_signed_product(Matrix<1>{}, Matrix<2>{}, Rows{});
    }
    Vec sums[kLanes];
    Matrix<0>::store(sums, sizeof(Vec));
    transpose(sums);
    for (int64_t i = 0, r = group * kMatrixSide; i < kMatrixSide && r < p_.x.shape[0]; ++i, ++r)
      finish<T>(p_, r, first, kLanes, Rows::finish(sums[i]));
  }

  const FewRowLinearParams& p_;
  const int64_t steps_, groups_;
  const cpu::Buffer rows_, columns_;  // the first as StreamedLinear packs them
};

template <class Rows, class X, class W, class T>
void multiply_few_rows(const FewRowLinearParams& p) {
  if constexpr (kOnMatrixUnit<Rows>) {
    if (MatrixLinear<Rows, X, W, T>::suits(p)) return MatrixLinear<Rows, X, W, T>(p).run();
  }
  StreamedLinear<Rows, X, W, T>(p).run();
}

}  // namespace vk::VK_ISA
