#include "shardwise/kernels/adamw.h"

#include <cmath>

#include "shardwise/kernels/vectorized.h"

namespace shardwise::kernels {
namespace {

float next_mean(float mean, float gradient, const AdamWFactors& factors) {
  return (factors.beta1 * mean) + (factors.gradient_share * gradient);
}

float next_mean_square(float mean_square, float gradient, const AdamWFactors& factors) {
  return (factors.beta2 * mean_square) + (factors.square_share * gradient * gradient);
}

float next_weight(float weight, float mean, float mean_square, const AdamWFactors& factors) {
  const float root = (std::sqrt(mean_square) * factors.root_correction) + factors.eps;
  return (factors.decay * weight) - (factors.step_size * mean / root);
}

}  // namespace

AdamWFactors::AdamWFactors(double lr, double beta1, double beta2, double eps, double weight_decay,
                           double step)
    : beta1(static_cast<float>(beta1)),
      gradient_share(static_cast<float>(1 - beta1)),
      beta2(static_cast<float>(beta2)),
      square_share(static_cast<float>(1 - beta2)),
      decay(static_cast<float>(1 - (lr * weight_decay))),
      step_size(static_cast<float>(lr / (1 - std::pow(beta1, step)))),
      root_correction(static_cast<float>(1 / std::sqrt(1 - std::pow(beta2, step)))),
      eps(static_cast<float>(eps)) {}

void adamw(float* weight, float* mean, float* mean_square, const float* gradient, std::size_t count,
           const AdamWFactors& factors) {
  vectorized([=] {
#pragma omp simd
    for (std::size_t i = 0; i < count; ++i) {
      mean[i] = next_mean(mean[i], gradient[i], factors);
      mean_square[i] = next_mean_square(mean_square[i], gradient[i], factors);
      weight[i] = next_weight(weight[i], mean[i], mean_square[i], factors);
    }
  });
}

void adamw_mean(float* mean, const float* gradient, std::size_t count,
                const AdamWFactors& factors) {
  vectorized([=] {
#pragma omp simd
    for (std::size_t i = 0; i < count; ++i) mean[i] = next_mean(mean[i], gradient[i], factors);
  });
}

void adamw_mean_square(float* mean_square, const float* gradient, std::size_t count,
                       const AdamWFactors& factors) {
  vectorized([=] {
#pragma omp simd
    for (std::size_t i = 0; i < count; ++i) {
      mean_square[i] = next_mean_square(mean_square[i], gradient[i], factors);
    }
  });
}

void adamw_weight(float* weight, const float* mean, const float* mean_square, std::size_t count,
                  const AdamWFactors& factors) {
  vectorized([=] {
#pragma omp simd
    for (std::size_t i = 0; i < count; ++i) {
      weight[i] = next_weight(weight[i], mean[i], mean_square[i], factors);
    }
  });
}

}  // namespace shardwise::kernels
