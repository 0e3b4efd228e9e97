#include "shardwise/optim/newton_schulz.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include <ATen/Functions.h>
#include <ATen/record_function.h>

#include "shardwise/layout/split.h"
#include "shardwise/ops/product.h"

// With X wide and G = X·Xᵀ, a step is X ← Z·X for Z = a·I + b·G + c·G². G and Z are symmetric, and
// so is any product of them, since they commute.
//
// A *run* of steps can stay among these small matrices: G ← Z·G·Z, and X is multiplied only once,
// by the product of the Zs. That is the Gram form.
namespace shardwise::optim {
namespace {

using Run = std::span<const Quintic>;

// A symmetric product is computed in bands of rows, each as far as the diagonal. An accelerator
// does better with one large product.
std::int64_t band_count(std::int64_t side, at::Device device) {
  constexpr std::int64_t kLeastRows = 96;
  constexpr std::int64_t kMostBands = 8;
  return device.is_cpu() ? std::clamp<std::int64_t>(side / kLeastRows, 1, kMostBands) : 1;
}

// Returns the work of a symmetric product, as a share of a general one's.
double symmetric_share(std::int64_t side, at::Device device) {
  const auto bands = static_cast<double>(band_count(side, device));
  return (bands + 1) / (2 * bands);
}

// result ← beta·result + left·right
at::Tensor add_general_product(at::Tensor result, const at::Tensor& left, const at::Tensor& right,
                               double beta) {
  ops::add_product_(result, left, right, beta);
  return result;
}

// result ← beta·result + alpha·left·right, where all of that is known to be symmetric.
at::Tensor add_symmetric_product(at::Tensor result, const at::Tensor& left, const at::Tensor& right,
                                 double beta, double alpha) {
  const std::int64_t side = result.size(1);
  const std::int64_t bands = band_count(side, result.device());
  for (std::int64_t band = 0; band < bands; ++band) {
    const auto [start, stop] = chunk(side, bands, band);
    const at::Tensor rows = result.slice(1, start, stop);
    ops::add_product_(rows.slice(2, 0, stop), left.slice(1, start, stop), right.slice(2, 0, stop),
                      beta, alpha);
    if (start > 0)
      result.slice(1, 0, start).slice(2, start, stop).copy_(rows.slice(2, 0, start).mT());
  }
  return result;
}

at::Tensor symmetric_product(const at::Tensor& left, const at::Tensor& right) {
  return add_symmetric_product(left.new_empty({left.size(0), left.size(1), left.size(1)}), left,
                               right, /*beta=*/0, /*alpha=*/1);
}

// Z without its a·I.
at::Tensor higher_terms(const at::Tensor& gram, const Quintic& step) {
  return add_symmetric_product(gram.clone(), gram, gram, step.b, step.c);
}

// Rounding gives G small negative eigenvalues, and each step multiplies them by a². So a run ends
// before they matter, and 16-bit floats take one step at a time.
std::vector<Run> runs_of(Run steps, std::int64_t side, std::int64_t length,
                         const at::TensorOptions& options) {
  constexpr double kMostGain = 50;
  const double share = symmetric_share(side, options.device());
  const bool is_cheaper =
      (1 + share) * static_cast<double>(length) > 3 * share * static_cast<double>(side);
  const bool may_join = is_cheaper && options.dtype().itemsize() >= sizeof(float);
  std::vector<Run> runs;
  double gain = 1;
  for (const Quintic& step : steps) {
    gain *= std::abs(step.a);
    if (may_join && !runs.empty() && gain <= kMostGain) {
      runs.back() = {runs.back().data(), runs.back().size() + 1};
    } else {
      runs.emplace_back(&step, 1);
      gain = std::abs(step.a);
    }
  }
  return runs;
}

// The result lies in memory as `x` does.
at::Tensor after_run(const at::Tensor& x, Run run) {
  at::Tensor gram = symmetric_product(x, x.mT());
  if (run.size() == 1)
    return add_general_product(x.clone(), higher_terms(gram, run[0]), x, run[0].a);
  at::Tensor product;
  for (const Quintic& step : run) {
    const at::Tensor z = higher_terms(gram, step);
    z.diagonal(0, 1, 2).add_(step.a);
    product = product.defined() ? symmetric_product(z, product) : z;
    if (&step != &run.back()) gram = symmetric_product(z, symmetric_product(gram, z));
  }
  return add_general_product(at::empty_like(x), product, x, /*beta=*/0);
}

}  // namespace

std::vector<Quintic> polar_express(int step_count) {
  static constexpr auto kBest = std::to_array<Quintic>({
      {8.28721201814563, -23.595886519098837, 17.300387312530933},
      {4.107059111542203, -2.9478499167379106, 0.5448431082926601},
      {3.9486908534822946, -2.908902115962949, 0.5518191394370137},
      {3.3184196573706015, -2.488488024314874, 0.51004894012372},
      {2.300652019954817, -1.6689039845747493, 0.4188073119525673},
      {1.891301407787398, -1.2679958271945868, 0.37680408948524835},
      {1.8750014808534479, -1.2500016453999487, 0.3750001645474248},
  });
  constexpr Quintic kLimit{1.875, -1.25, 0.375};
  // Inputs are first divided by this, since one that rounding lifts past its range would diverge.
  // The first step's are divided twice, once for the norm.
  constexpr double kMargin = 1.01;
  std::vector<Quintic> steps(step_count, kLimit);
  for (std::size_t i = 0; i < std::min(steps.size(), kBest.size()); ++i) {
    const double scale = i == 0 ? kMargin * kMargin : kMargin;
    steps[i] = {kBest[i].a / scale, kBest[i].b / std::pow(scale, 3),
                kBest[i].c / std::pow(scale, 5)};
  }
  return steps;
}

void orthogonalize_(const at::Tensor& matrices, const NewtonSchulz& iteration) {
  RECORD_FUNCTION("shardwise::orthogonalize", std::vector<c10::IValue>{matrices});
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::Tensor wide = matrices.size(1) > matrices.size(2) ? matrices.mT() : matrices;
  const auto runs = runs_of(iteration.steps, wide.size(1), wide.size(2), wide.options());
  // A CPU takes only as many at once as stay in its cache.
  constexpr std::int64_t kCachedElements = 262'144;
  const std::int64_t at_once =
      wide.is_cpu() ? kCachedElements / (wide.size(1) * wide.size(2)) : wide.size(0);
  for (const at::Tensor& batch : wide.split(std::max<std::int64_t>(at_once, 1))) {
    const at::Tensor norms =
        at::linalg_vector_norm(batch, 2, at::IntArrayRef{1, 2}, /*keepdim=*/true);
    at::Tensor x = batch.div(norms.clamp_min(iteration.eps));
    for (const Run run : runs) x = after_run(x, run);
    batch.copy_(x);
  }
}

double orthogonalization_cost(std::int64_t rows, std::int64_t columns,
                              const NewtonSchulz& iteration, const at::TensorOptions& options) {
  const auto [side, length] = std::minmax(rows, columns);
  const double share = symmetric_share(side, options.device());
  const double with_x = std::pow(side, 2) * static_cast<double>(length);
  double cost = 0;
  for (const Run run : runs_of(iteration.steps, side, length, options)) {
    const auto small_products = static_cast<double>((4 * run.size()) - 3);
    cost += ((1 + share) * with_x) + (small_products * share * std::pow(side, 3));
  }
  return cost;
}

}  // namespace shardwise::optim
