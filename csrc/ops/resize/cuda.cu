// A block makes a square of a canvas. Only the GPU knows the sources' sizes, so Pillow's image between the
// passes never leaves shared memory: a block makes what it needs of it, kSide lines at a time.
#include "cuda/divisor.h"
#include "cuda/launch.h"
#include "cuda/reduce.h"
#include "ops/resize/filters.h"

namespace vk::cuda {
namespace {

constexpr int kSide = 32, kWarps = 8, kThreads = 32 * kWarps, kMine = kSide / kWarps;

struct Params {
  Tensor out, pixels, layout, levels;
  Filter filter;
  Order order;
  float fill;
  Divisor squares_across, squares_down;
};

// A thread has this column of the square, and every kWarps-th row.
VK_DEVICE int my_column() { return lane_index(); }
VK_DEVICE int my_row(int i) { return warp_index() + kWarps * i; }

// One side of the square, counted from the place's corner.
struct Side {
  int start, source, target;
  int64_t stride;

  VK_DEVICE bool has(int i) const { return 0 <= start + i && start + i < target; }
  VK_DEVICE bool is_outside() const { return !target || start + kSide <= 0 || start >= target; }
};

// Of values, since a choice between addresses would put both sides in local memory.
VK_DEVICE Side pick(bool first, Side a, Side b) {
  return {first ? a.start : b.start, first ? a.source : b.source, first ? a.target : b.target,
          first ? a.stride : b.stride};
}

using Levels = int[kMine][3];

struct Square {
  VK_DEVICE explicit Square(const Params& p) : image(block_index()) {
    left = kSide * p.squares_across.take(image), top = kSide * p.squares_down.take(image);
    const PixelLayout layout([&](int column) { return load(p.layout.at<int64_t>(image, column)); });
    const PixelSource& from = layout.source;
    const Place& to = layout.place;
    is_bad =
        !to.lies_in(p.out.shape[2], p.out.shape[1]) || !(to.is_empty() || from.lies_in(p.pixels.shape[0]));
    if (is_bad || to.is_empty()) return;
    across = {left - int(to.left), int(from.width), int(to.width), from.pixel_stride};
    down = {top - int(to.top), int(from.height), int(to.height), from.row_stride};
    pixels = p.pixels.at<uint8_t>(from.offset), channel_stride = from.channel_stride;
    down_first = goes_down_first(p.order, from, to);
  }

  VK_DEVICE bool has_source() const { return !across.is_outside() && !down.is_outside(); }
  VK_DEVICE int level(int64_t byte, int c) const { return load(pixels + byte + c * channel_stride); }

  VK_DEVICE void write(const Params& p, const Levels& levels) const {
    VK_UNROLLED (int i = 0; i < kMine; ++i) {
      const int x = left + my_column(), y = top + my_row(i);
      if (x >= p.out.shape[2] || y >= p.out.shape[1]) return;
      const int64_t first = 3 * ((image * p.out.shape[1] + y) * p.out.shape[2] + x);
      float values[3];
      VK_UNROLLED (int c = 0; c < 3; ++c) {
        const bool inside = across.has(my_column()) && down.has(my_row(i));
        values[c] = inside ? load(p.levels.at<float>(c) + levels[i][c]) : is_bad ? kNan : p.fill;
      }
      VK_UNROLLED (int c = 0; c < 3; ++c) {
        p.out.dtype == DType::uint8 ? store(p.out.at<uint8_t>() + first + c, to_byte(values[c]))
                                    : store_float(p.out.data, p.out.dtype, first + c, values[c]);
      }
    }
  }

  int image, left, top;
  Side across = {}, down = {};
  const uint8_t* pixels = nullptr;
  int64_t channel_stride = 0;
  bool is_bad, down_first = false;
};

// ---- OpenCV

VK_KERNEL(kThreads, 3) opencv_kernel(const Params p) {
  const Square square(p);
  Levels levels = {};
  if (square.has_source()) {
    Taps* const taps = shared_memory<Taps>();  // of the columns, and then of the rows
    if (warp_index() < 2) {
      const Side side = pick(warp_index(), square.down, square.across);
      const int index = clamped(side.start + lane_index(), side.target - 1);
      store(taps + thread_index(), OpenCvAxis(side.source, side.target, !warp_index()).taps(index));
    }
    sync_block();
    const Taps columns = load(taps + my_column());
    VK_UNROLLED (int i = 0; i < kMine; ++i) {
      const Taps rows = load(taps + kSide + my_row(i));
      VK_UNROLLED (int c = 0; c < 3; ++c) {
        const auto line = [&](int y) {
          return mix_across(columns,
                            square.level(y * square.down.stride + columns.first * square.across.stride, c),
                            square.level(y * square.down.stride + columns.second * square.across.stride, c));
        };
        levels[i][c] = mix_down(rows, line(rows.first), line(rows.second));
      }
    }
  }
  square.write(p, levels);
}

// ---- Pillow

using Range = Pack<int, 2>;  // half-open, of source pixels

// The outputs of one pass, and up to kSide weights of each. The padding spreads them over the banks.
struct Pass {
  Range ranges[kSide];
  Pack<double, 2> spans[kSide];  // centres and totals
  int weights[kSide][kSide + 1];

  // By one warp. An output outside the place has no taps.
  VK_DEVICE void plan(Filter filter, const Side& side) {
    Span span = {};
    if (side.has(lane_index()))
      span = PillowAxis(filter, side.source, side.target).span(side.start + lane_index());
    store(ranges + lane_index(), {span.first, span.first + span.count});
    store(spans + lane_index(), {span.centre, span.total});
  }

  // The block stores the weights of pixels `from` to `to` of each lane's output, from column 0 on.
  VK_DEVICE void weigh(Filter filter, const Side& side, int from, int to) {
    if (from + warp_index() >= to) return;
    const PillowAxis axis(filter, side.source, side.target);
    const Pack<double, 2> span = load(spans + lane_index());
    for (int x = from + warp_index(); x < to; x += kWarps)
      store(&weights[lane_index()][x - from], axis.weight({0, 0, span[0], span[1]}, x));
  }
};

struct Shared {
  Pass first, second;
  uint32_t between[kSide][kSide + 1];  // a pixel in each word, by line and by output of the first pass
};

VK_DEVICE void start_sums(Levels& sums) {
  VK_UNROLLED (int i = 0; i < 3 * kMine; ++i) sums[i / 3][i % 3] = kHalfLevel;
}

// In either order of the passes, neighbouring lanes take neighbouring columns.
VK_DEVICE void resample(const Params& p, const Square& square, Levels& sums) {
  Shared& shared = *shared_memory<Shared>();
  const bool turned = square.down_first;
  const Side first = pick(turned, square.down, square.across),
             second = pick(turned, square.across, square.down);
  const auto along_first = [=](int i) { return turned ? my_row(i) : my_column(); };
  const auto along_second = [=](int i) { return turned ? my_column() : my_row(i); };
  if (warp_index() < 2)
    (warp_index() ? shared.second : shared.first).plan(p.filter, pick(warp_index(), second, first));
  sync_block();
  const Range taps = load(shared.first.ranges + lane_index()),
              lines = load(shared.second.ranges + lane_index());
  const int most_taps = warp_reduce<Max>(taps[1] - taps[0]), end = warp_reduce<Max>(lines[1]);
  const int begin = warp_reduce<Min>(lines[0] < lines[1] ? lines[0] : end);
  start_sums(sums);
  for (int line = begin; line < end; line += kSide) {
    Levels between;
    start_sums(between);
    for (int tap = 0; tap < most_taps; tap += kSide) {
      if (line == begin || most_taps > kSide) {
        sync_block();
        shared.first.weigh(p.filter, first, taps[0] + min(tap, taps[1] - taps[0]),
                           taps[0] + min(tap + kSide, taps[1] - taps[0]));
        sync_block();
      }
      VK_UNROLLED (int i = 0; i < kMine; ++i) {
        const Range mine = load(shared.first.ranges + along_first(i));
        const int count = line + along_second(i) < end ? min(mine[1] - mine[0] - tap, kSide) : 0;
#pragma unroll 4
        for (int k = 0; k < count; ++k) {
          const int64_t byte = (line + along_second(i)) * second.stride + (mine[0] + tap + k) * first.stride;
          const int weight = load(&shared.first.weights[along_first(i)][k]);
          VK_UNROLLED (int c = 0; c < 3; ++c) between[i][c] += weight * square.level(byte, c);
        }
      }
    }
    sync_block();
    VK_UNROLLED (int i = 0; i < kMine; ++i) {
      store(&shared.between[along_second(i)][along_first(i)],
            level_of(between[i][0]) | level_of(between[i][1]) << 8 | level_of(between[i][2]) << 16);
    }
    shared.second.weigh(p.filter, second, max(lines[0], line), min(lines[1], line + kSide));
    sync_block();
    VK_UNROLLED (int i = 0; i < kMine; ++i) {
      const Range mine = load(shared.second.ranges + along_second(i));
      const int from = max(mine[0], line), to = min(mine[1], line + kSide);
#pragma unroll 2
      for (int y = from; y < to; ++y) {
        const int weight = load(&shared.second.weights[along_second(i)][y - from]);
        const int pixel = load(&shared.between[y - line][along_first(i)]);
        VK_UNROLLED (int c = 0; c < 3; ++c) sums[i][c] += weight * (pixel >> 8 * c & 255);
      }
    }
  }
  VK_UNROLLED (int i = 0; i < 3 * kMine; ++i) sums[i / 3][i % 3] = level_of(sums[i / 3][i % 3]);
}

VK_KERNEL(kThreads, 2) pillow_kernel(const Params p) {
  const Square square(p);
  Levels levels = {};
  if (square.has_source()) resample(p, square, levels);
  square.write(p, levels);
}

void resize(Context& context, Tensor out, Tensor pixels, Tensor layout, std::string name, Tensor levels,
            double fill, int64_t order) {
  const int64_t across = ceil_div(out.shape[2], kSide), down = ceil_div(out.shape[1], kSide);
  const Filter filter = filter_named(name);
  const bool opencv = filter == Filter::opencv;
  launch(context, opencv ? opencv_kernel : pillow_kernel, out.shape[0] * down * across, kThreads,
         opencv ? 2 * kSide * sizeof(Taps) : sizeof(Shared),
         {out, pixels, layout, levels, filter, static_cast<Order>(order), static_cast<float>(fill),
          Divisor(across), Divisor(down)});
}

const Export exported("resize", resize);

}  // namespace
}  // namespace vk::cuda
