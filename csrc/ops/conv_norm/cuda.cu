// A block convolves a few strips of pixels in all their channels, and then normalises them while they are
// still in the cache.
#include "cuda/divisor.h"
#include "cuda/launch.h"
#include "cuda/layer_norm.h"

namespace vk::cuda {
namespace {

constexpr int kThreads = 256, kStrip = 8;

struct Params {
  Tensor mixed, normed, x, kernel, conv_bias, weight, bias;
  float eps;
  int lanes, strips, block_strips;
  Divisor vectors, across, height;
};

struct Strip {
  VK_DEVICE Strip(const Params& p, int index) : image(index) {
    left = p.across.take(image) * kStrip;
    row = p.height.take(image);
  }

  int image, row, left;
};

// The 3x3 weights of N channels, channel after channel. Vectors need them to lie so in memory too.
template <class T, int N>
VK_DEVICE void load_taps(float (&taps)[9 * N], const Tensor& kernel, int channel) {
  VK_UNROLLED (int i = 0; i < 9; ++i) {
    const Loaded<T, N> found(N == 1 ? kernel.at<T>(channel, 0, i / 3, i % 3) : kernel.at<T>(channel) + N * i);
    VK_UNROLLED (int j = 0; j < N; ++j) taps[N * i + j] = found[j];
  }
}

template <class T, int N>
VK_DEVICE void convolve_strip(const Params& p, const Strip& strip, int channel) {
  const int width = p.x.shape[2];
  float taps[9 * N];
  load_taps<T, N>(taps, p.kernel, channel);
  Pack<float, N> sums[kStrip];
  const Loaded<T, N> bias(p.conv_bias.at<T>(channel));
  VK_UNROLLED (int i = 0; i < kStrip * N; ++i) sums[i / N][i % N] = bias[i % N];
  VK_UNROLLED (int down = 0; down < 3; ++down) {
    const int row = strip.row + down - 1;
    const T* const first = p.x.at<T>(strip.image, row, strip.left) + channel;
    Loaded<T, N> inputs[kStrip + 2];
    VK_UNROLLED (int i = -1; i <= kStrip; ++i) {
      const bool inside = 0 <= row && row < p.height.value() && 0 <= strip.left + i && strip.left + i < width;
      inputs[i + 1] = {first + i * p.x.strides[2], inside};
    }
    VK_UNROLLED (int i = -1; i <= kStrip; ++i) {
      const Loaded<T, N>& x = inputs[i + 1];
      VK_UNROLLED (int across = 0; across < 3; ++across) {
        const int pixel = i + 1 - across;
        if (pixel < 0 || pixel >= kStrip) continue;
        VK_UNROLLED (int j = 0; j < N; ++j) {
          sums[pixel][j] = fmaf(x[j], taps[9 * j + 3 * down + across], sums[pixel][j]);
          if (down == 1 && across == 1) sums[pixel][j] += x[j];
        }
      }
    }
  }
  VK_UNROLLED (int i = 0; i < kStrip; ++i) {
    if (strip.left + i < width)
      store_floats(p.mixed.at<T>(strip.image, strip.row, strip.left + i) + channel, sums[i]);
  }
}

template <class T, int N>
VK_KERNEL(kThreads, sizeof(T) == 2 ? 2 : 1) conv_norm_kernel(const Params p) {
  const int first = block_index() * p.block_strips, strips = min(p.block_strips, p.strips - first);
  for (int i = thread_index(); i < strips * p.vectors.value(); i += kThreads)
    convolve_strip<T, N>(p, Strip(p, first + p.vectors.quotient(i)), N * p.vectors.remainder(i));
  sync_block();
  for (int done = 0; done < strips * kStrip; done += kThreads / p.lanes) {
    const int pixel = done + thread_index() / p.lanes;
    const Strip strip(p, first + min(pixel / kStrip, strips - 1));
    const int column = strip.left + pixel % kStrip;
    const T* const mixed = p.mixed.at<T>(strip.image, strip.row, column);
    layer_norm<N>(p.normed.at<T>(strip.image, strip.row, column),
                  pixel < strips * kStrip && column < p.x.shape[2] ? p.x.shape[3] : 0, p.lanes,
                  p.weight.at<T>(0), p.bias.at<T>(0), p.eps,
                  [&](int channel, bool wanted) { return Loaded<T, N>(mixed + channel, wanted); });
  }
}

void conv_norm(Context& context, Tensor mixed, Tensor normed, Tensor x, Tensor kernel, Tensor conv_bias,
               Tensor weight, Tensor bias, double eps) {
  const int64_t across = ceil_div(x.shape[2], kStrip), strips = x.shape[0] * x.shape[1] * across;
  if (strips * kStrip > INT32_MAX) fail("conv_norm takes fewer than 2^31 pixels on a GPU; split the batch");
  const bool dense_taps = kernel.strides[0] == 9 && kernel.strides[2] == 3 &&
                          reinterpret_cast<uintptr_t>(kernel.data) % (4 * kernel.element_size()) == 0;
  dispatch_vectors(
      x.dtype, dense_taps && all_aligned(4, x, conv_bias, weight, bias), [&](auto type, auto count) {
        const int lanes = lanes_for(x.shape[3], count), vectors = x.shape[3] / count,
                  block_strips = max(1, kThreads / vectors);
        launch(
            context, conv_norm_kernel<decltype(type), decltype(count)::value>, ceil_div(strips, block_strips),
            kThreads, 0,
            {mixed, normed, x, kernel, conv_bias, weight, bias, static_cast<float>(eps), lanes,
             static_cast<int>(strips), block_strips, Divisor(vectors), Divisor(across), Divisor(x.shape[1])});
      });
}

const Export exported("conv_norm", conv_norm);

}  // namespace
}  // namespace vk::cuda
