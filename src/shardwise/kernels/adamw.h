#pragma once

// AdamW on fp32. Its three parts can also run one after the other, with the same bits.

#include <cstddef>

namespace shardwise::kernels {

struct AdamWFactors {
  // `step` counts from 1.
  AdamWFactors(double lr, double beta1, double beta2, double eps, double weight_decay, double step);

  float beta1;
  float gradient_share;
  float beta2;
  float square_share;
  float decay;
  float step_size;
  float root_correction;
  float eps;
};

void adamw(float* weight, float* mean, float* mean_square, const float* gradient, std::size_t count,
           const AdamWFactors& factors);

void adamw_mean(float* mean, const float* gradient, std::size_t count, const AdamWFactors& factors);
void adamw_mean_square(float* mean_square, const float* gradient, std::size_t count,
                       const AdamWFactors& factors);
void adamw_weight(float* weight, const float* mean, const float* mean_square, std::size_t count,
                  const AdamWFactors& factors);

}  // namespace shardwise::kernels
