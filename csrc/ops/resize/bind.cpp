#include "core/binding.h"
#include "ops/resize/params.h"

namespace vk {

static void resize(int threads, Tensor out, Tensor pixels, Tensor table, const std::string& filter,
                   Tensor levels, double fill, int64_t order) {
  std::vector<PixelLayout> layouts;
  for (int64_t i = 0; i < table.shape[0]; ++i) {
    const auto& [source, place] = layouts.emplace_back([&](int column) { return table.integer(i, column); });
    if (!place.lies_in(out.shape[2], out.shape[1]))
      fail("layout[", i, "]'s place must lie inside the canvas of (", out.shape[2], ", ", out.shape[1],
           "), but its size is (", place.width, ", ", place.height, ") at (", place.left, ", ", place.top,
           ")");
    if (!place.is_empty() && !source.lies_in(pixels.shape[0]))
      fail("layout[", i, "]'s source must have 1 to 2^30 pixels, inside the ", pixels.shape[0],
           " bytes given");
  }
  for (int64_t i = 0; i < table.shape[0]; ++i)
    cpu::resize({threads, out, i, pixels.at<uint8_t>(), layouts[i], filter_named(filter),
                 static_cast<Order>(order), levels, static_cast<float>(fill)});
}

static const Binding resize_binding("resize", resize);

}  // namespace vk
