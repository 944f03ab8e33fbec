#pragma once

#include "cuda/hardware.h"

namespace vk::cuda {

// Divides numbers below 2^31 by a constant of the call, by a multiply and a shift. A GPU has no divider.
class Divisor {
 public:
  explicit Divisor(int64_t value) : value_(value < 1 ? 1 : value < INT32_MAX ? value : INT32_MAX) {
    while (int64_t{1} << (shift_ - 31) < value_) ++shift_;
    factor_ = ((uint64_t{1} << shift_) + value_ - 1) / value_;
  }

  VK_ANYWHERE int value() const { return value_; }
  VK_DEVICE int quotient(int x) const { return uint64_t{factor_} * static_cast<uint32_t>(x) >> shift_; }
  VK_DEVICE int remainder(int x) const { return x - quotient(x) * value_; }

  // Splits off the remainder, and leaves the quotient in x.
  VK_DEVICE int take(int& x) const {
    const int rest = remainder(x);
    x = quotient(x);
    return rest;
  }

 private:
  int value_, shift_ = 31;
  uint32_t factor_;
};

}  // namespace vk::cuda
