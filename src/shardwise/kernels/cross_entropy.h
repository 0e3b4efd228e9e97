#pragma once

#include <cstdint>

#include "shardwise/kernels/dtype.h"

namespace shardwise::kernels {

// One row of a head's outputs, in bfloat16, float32 or float64. A logit is `scale` times an output,
// or with a cap, cap * tanh(that / cap).
struct Logits {
  void* outputs = nullptr;
  std::int64_t classes = 0;
  DType dtype = DType::kFloat32;
  double scale = 1;
  double cap = 0;
};

double log_sum_exp(const Logits& logits);

// Returns the cross-entropy, and replaces the outputs by its gradient times `weight`.
//
// A row with only some of the classes needs the `lse` of them all. If its label is among the
// others, that is -1, and the loss counts as zero here.
double cross_entropy(const Logits& logits, std::int64_t label, double weight,
                     const double* lse = nullptr);

// What objectives for preferences and rewards read of a row's softmax.
struct Prediction {
  double log_prob = 0;  // That of the label.
  double entropy = 0;
  double log_sum_squares = 0;  // The logarithm of the sum of the squared probabilities.
  double mean_logit = 0;
  bool is_top = false;  // Whether the label is the first of the likeliest classes.
};

Prediction predict(const Logits& logits, std::int64_t label);

// Replaces the outputs by their gradient, given those of the log-probability and the entropy.
void predict_backward(const Logits& logits, std::int64_t label, double to_log_prob,
                      double to_entropy);

}  // namespace shardwise::kernels
