#pragma once

#include <cstdint>
#include <vector>

#include <ATen/core/Tensor.h>

namespace shardwise::optim {

// One step, which maps each singular value s to a·s + b·s³ + c·s⁵.
struct Quintic {
  double a = 3.4445;
  double b = -4.7750;
  double c = 2.0315;
  bool operator==(const Quintic&) const = default;
};

// A matrix is divided by its Frobenius norm, or by `eps` if that is more, and takes the steps.
struct NewtonSchulz {
  std::vector<Quintic> steps = std::vector<Quintic>(5);
  double eps = 1e-7;
  bool operator==(const NewtonSchulz&) const = default;
};

// The steps of Amsel, Persson, Musco and Gower, "The Polar Express" (2025). Unlike the default
// ones they converge: each is the best quintic for the range that those before it leave.
std::vector<Quintic> polar_express(int step_count);

// Replaces each matrix of a batch, [count, rows, columns], by a nearly orthogonal one. It computes
// in the batch's dtype.
void orthogonalize_(const at::Tensor& matrices, const NewtonSchulz& iteration);

// The multiplications that one matrix takes.
double orthogonalization_cost(std::int64_t rows, std::int64_t columns,
                              const NewtonSchulz& iteration, const at::TensorOptions& options);

}  // namespace shardwise::optim
