#include "shardwise/kernels/layers.h"

#include <cmath>
#include <limits>
#include <vector>

#include "shardwise/kernels/arithmetic.h"

namespace shardwise::kernels {
namespace {

template <class Wide, class T>
Wide inverse_rms(const T* row, std::int64_t width, double eps) {
  const Wide squares = sum_over<Wide>(
      width, [=](std::int64_t i) { return static_cast<Wide>(row[i]) * static_cast<Wide>(row[i]); });
  return 1 / std::sqrt((squares / static_cast<Wide>(width)) + static_cast<Wide>(eps));
}

}  // namespace

void rms_norm(void* output, const void* input, const void* weight, double eps, Matrix shape) {
  for_dtype(shape.dtype, [=]<class T, class Wide> {
    const std::int64_t width = shape.width;
    const T* w = static_cast<const T*>(weight);
    for (std::int64_t start = 0; start < shape.rows * width; start += width) {
      T* y = static_cast<T*>(output) + start;
      const T* x = static_cast<const T*>(input) + start;
      const Wide factor = inverse_rms<Wide>(x, width, eps);
      for_each_element(width, [=](std::int64_t i) {
        y[i] = static_cast<T>(static_cast<Wide>(x[i]) * factor * static_cast<Wide>(w[i]));
      });
    }
  });
}

void rms_norm_backward(void* input_gradient, void* weight_gradient, const void* gradient,
                       const void* input, const void* weight, double eps, Matrix shape) {
  for_dtype(shape.dtype, [=]<class T, class Wide> {
    const std::int64_t width = shape.width;
    const T* w = static_cast<const T*>(weight);
    Wide* dw = static_cast<Wide*>(weight_gradient);
    for (std::int64_t start = 0; start < shape.rows * width; start += width) {
      T* dx = static_cast<T*>(input_gradient) + start;
      const T* dy = static_cast<const T*>(gradient) + start;
      const T* x = static_cast<const T*>(input) + start;
      const Wide factor = inverse_rms<Wide>(x, width, eps);
      const auto normed = [=](std::int64_t i) { return static_cast<Wide>(x[i]) * factor; };
      const auto pull = [=](std::int64_t i) {
        return static_cast<Wide>(dy[i]) * static_cast<Wide>(w[i]);
      };
      const Wide along =
          sum_over<Wide>(width, [=](std::int64_t i) { return pull(i) * normed(i); }) /
          static_cast<Wide>(width);
      for_each_element(width, [=](std::int64_t i) {
        dw[i] += static_cast<Wide>(dy[i]) * normed(i);
        dx[i] = static_cast<T>(factor * (pull(i) - (normed(i) * along)));
      });
    }
  });
}

void swiglu(void* output, const void* gate, const void* up, Matrix shape) {
  for_dtype(shape.dtype, [=]<class T, class Wide> {
    T* y = static_cast<T*>(output);
    const T* gates = static_cast<const T*>(gate);
    const T* ups = static_cast<const T*>(up);
    for_each_element(shape.rows * shape.width, [=](std::int64_t i) {
      const auto x = static_cast<Wide>(gates[i]);
      y[i] = static_cast<T>(x * sigmoid(x) * static_cast<Wide>(ups[i]));
    });
  });
}

void swiglu_backward(void* gate_gradient, void* up_gradient, const void* gradient, const void* gate,
                     const void* up, Matrix shape) {
  for_dtype(shape.dtype, [=]<class T, class Wide> {
    T* to_gates = static_cast<T*>(gate_gradient);
    T* to_ups = static_cast<T*>(up_gradient);
    const T* gradients = static_cast<const T*>(gradient);
    const T* gates = static_cast<const T*>(gate);
    const T* ups = static_cast<const T*>(up);
    for_each_element(shape.rows * shape.width, [=](std::int64_t i) {
      const auto dy = static_cast<Wide>(gradients[i]);
      const auto x = static_cast<Wide>(gates[i]);
      const Wide opening = sigmoid(x);
      const Wide silu = x * opening;
      to_gates[i] =
          static_cast<T>(dy * static_cast<Wide>(ups[i]) * (opening + (silu * (1 - opening))));
      to_ups[i] = static_cast<T>(dy * silu);
    });
  });
}

void rotary_embedding(void* output, const void* input, const void* cosines, const void* sines,
                      std::int64_t heads, Matrix shape) {
  for_dtype(shape.dtype, [=]<class T, class Wide> {
    const std::int64_t width = shape.width;
    const std::int64_t half = width / 2;
    for (std::int64_t row = 0; row < shape.rows * heads; ++row) {
      T* y = static_cast<T*>(output) + (row * width);
      const T* x = static_cast<const T*>(input) + (row * width);
      const T* cos = static_cast<const T*>(cosines) + (row / heads * width);
      const T* sin = static_cast<const T*>(sines) + (row / heads * width);
      for_each_element(half, [=](std::int64_t i) {
        const auto first = static_cast<Wide>(x[i]);
        const auto second = static_cast<Wide>(x[half + i]);
        y[i] = static_cast<T>((first * static_cast<Wide>(cos[i])) -
                              (second * static_cast<Wide>(sin[i])));
        y[half + i] = static_cast<T>((second * static_cast<Wide>(cos[half + i])) +
                                     (first * static_cast<Wide>(sin[half + i])));
      });
    }
  });
}

void cross_entropy(double* losses, void* logits, const std::int64_t* labels, double scale,
                   Matrix shape) {
  for_dtype(shape.dtype, [=]<class T, class Wide> {
    // Odds below e^-60 count for nothing, and would become subnormals, on which products crawl.
    constexpr Wide kNegligible = -60;
    const std::int64_t width = shape.width;
    std::vector<Wide> scratch(width);
    Wide* const odds = scratch.data();
    for (std::int64_t row = 0; row < shape.rows; ++row) {
      T* values = static_cast<T*>(logits) + (row * width);
      const auto logit = [=](std::int64_t i) { return static_cast<Wide>(values[i]); };
      const Wide top = fold(width, std::numeric_limits<Wide>::lowest(), logit,
                            [](Wide a, Wide b) { return a > b ? a : b; });
      for_each_element(width, [=](std::int64_t i) {
        const Wide below = logit(i) - top;
        odds[i] = below < kNegligible ? 0 : exponential(below);
      });
      const Wide total = sum_over<Wide>(width, [=](std::int64_t i) { return odds[i]; });
      losses[row] = std::log(total) + (top - logit(labels[row]));
      odds[labels[row]] -= total;
      const auto factor = static_cast<Wide>(scale / total);
      for_each_element(width,
                       [=](std::int64_t i) { values[i] = static_cast<T>(odds[i] * factor); });
    }
  });
}

}  // namespace shardwise::kernels
