#include "shardwise/optim/clip.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_set>
#include <vector>

#include <ATen/Parallel.h>

#include "shardwise/device/memory.h"
#include "shardwise/dtensor/impl.h"
#include "shardwise/kernels/reduce.h"
#include "shardwise/optim/shards.h"

namespace shardwise {
namespace {

// This sums blocks of a fixed size, so that the result does not depend on the number of threads.
double sum_of_squares(const at::Tensor& tensor, kernels::DType dtype) {
  constexpr std::int64_t kBlock = 262'144;
  const auto* data = static_cast<const std::byte*>(tensor.const_data_ptr());
  std::vector<double> sums((tensor.numel() + kBlock - 1) / kBlock);
  at::parallel_for(0, std::ssize(sums), 1, [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t block = first; block < last; ++block) {
      const std::int64_t start = block * kBlock;
      sums[block] = kernels::sum_of_squares(data + (start * tensor.element_size()),
                                            std::min(kBlock, tensor.numel() - start), dtype);
    }
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

// A norm in the making. A shard's *share* is the sum of its |x|^order, or for the infinity norm its
// largest |x|. Shares that are spread over the same groups go into one tally.
class Norm {
 public:
  Norm(double order, at::Device device)
      : order_(order),
        options_(at::TensorOptions(device.is_cpu() ? at::kDouble : at::kFloat).device(device)) {}

  void add(const at::Tensor& gradient) {
    const Layout layout = optim::shard_layout(gradient);
    std::vector<comm::Group> groups;
    for (const auto& [dim, split] : layout.splits()) {
      for (const Split::Axis& axis : split.axes()) {
        groups.push_back(dtensor::contents_of(gradient).mesh.group(axis.mesh_dim));
      }
    }
    auto tally = std::ranges::find(tallies_, groups, &Tally::groups);
    if (tally == tallies_.end()) {
      tally = tallies_.insert(tally, {groups, {at::zeros({}, options_)}});
    }
    const at::Tensor shard = optim::shard_of(gradient, gradient);
    if (shard.numel() > 0) tally->shares.push_back(share_of(shard).to(options_));
  }

  // The ranks of `stages` have other gradients.
  at::Tensor total(const comm::Group* stages) const {
    std::vector<at::Tensor> sums;
    std::vector<comm::Group> groups;
    for (const Tally& tally : tallies_) {
      sums.push_back(combine(at::stack(tally.shares)));
      for (const comm::Group& group : tally.groups) {
        if (std::ranges::count(groups, group) == 0) groups.push_back(group);
      }
    }
    const comm::ScopedLabel label("the gradient norm");
    const comm::OptimizerPhase phase;
    for (const comm::Group& group : groups) {
      const at::Tensor reduced = reduce(at::stack(sums), group);
      for (std::int64_t i = 0; i < std::ssize(tallies_); ++i) {
        if (std::ranges::count(tallies_[i].groups, group) > 0) sums[i] = reduced[i];
      }
    }
    at::Tensor all = sums.empty() ? at::zeros({}, options_) : combine(at::stack(sums));
    if (stages != nullptr) all = reduce(all, *stages);
    return is_max() ? all : all.pow(1 / order_);
  }

 private:
  struct Tally {
    std::vector<comm::Group> groups;
    std::vector<at::Tensor> shares;
  };

  bool is_max() const { return std::isinf(order_); }
  at::Tensor combine(const at::Tensor& shares) const {
    return is_max() ? shares.max() : shares.sum();
  }

  at::Tensor reduce(const at::Tensor& sums, const comm::Group& group) const {
    if (!is_max()) {
      group.all_reduce(sums, Reduction::kSum);
      return sums;
    }
    // Not every backend's maximum keeps a NaN.
    const at::Tensor flagged = at::stack({sums, sums.isnan().to(options_)});
    group.all_reduce(flagged, Reduction::kMax);
    return flagged[0].masked_fill(flagged[1] > 0, NAN);
  }

  at::Tensor share_of(const at::Tensor& shard) const {
    const auto dtype = loop_dtype(shard.scalar_type());
    if (order_ == 2 && shard.is_cpu() && dtype && shard.is_non_overlapping_and_dense()) {
      return at::scalar_tensor(sum_of_squares(shard, *dtype), at::kDouble);
    }
    const at::Tensor norm = at::linalg_vector_norm(
        shard, order_, {}, false, c10::promoteTypes(shard.scalar_type(), at::kFloat));
    return is_max() ? norm : norm.to(options_).pow(order_);
  }

  double order_;
  at::TensorOptions options_;
  std::vector<Tally> tallies_;
};

// Offloaded gradients are on the CPU, but their group communicates on the mesh's device.
at::Device device_for(std::span<const at::Tensor> gradients) {
  const auto spread = std::ranges::find_if(gradients, dtensor::impl_of);
  return spread == gradients.end() ? gradients.front().device()
                                   : dtensor::contents_of(*spread).mesh.device();
}

}  // namespace

at::Tensor clip_grad_norm_(std::span<const at::Tensor> parameters, double max_norm,
                           double norm_type, bool error_if_nonfinite) {
  return clip_norm_(gradients_of(parameters), max_norm, norm_type, error_if_nonfinite);
}

std::vector<at::Tensor> gradients_of(std::span<const at::Tensor> parameters) {
  std::vector<at::Tensor> gradients;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const at::Tensor& parameter : parameters) {
    if (parameter.grad().defined() && seen.insert(parameter.unsafeGetTensorImpl()).second) {
      gradients.push_back(parameter.grad());
    }
  }
  return gradients;
}

at::Tensor clip_norm_(std::span<const at::Tensor> gradients, double max_norm, double norm_type,
                      bool error_if_nonfinite, const std::optional<OtherStages>& others) {
  TORCH_CHECK_VALUE(norm_type > 0, "norm_type must be positive or inf, got ", norm_type);
  TORCH_CHECK_VALUE(max_norm >= 0, "max_norm must not be negative, got ", max_norm);
  const at::NoGradGuard no_grad;
  if (gradients.empty() && !others) return at::zeros({});

  Norm norm(norm_type, others ? others->line.device() : device_for(gradients));
  at::ScalarType dtype = at::kFloat;
  for (const at::Tensor& gradient : gradients) {
    norm.add(gradient);
    dtype = c10::promoteTypes(dtype, c10::toRealValueType(gradient.scalar_type()));
  }
  at::Tensor total = norm.total(others ? &others->line.group(0) : nullptr).to(dtype);
  TORCH_CHECK(!error_if_nonfinite || total.isfinite().item<bool>(), "the gradient norm of order ",
              norm_type,
              " is non-finite, so it cannot be clipped; pass error_if_nonfinite=False "
              "to scale the gradients by it anyway");

  const at::Tensor scale = (total + 1e-6).reciprocal().mul(max_norm).clamp_max(1);
  // On an accelerator, looking at the scale would cost more than multiplying by one.
  if (scale.is_cpu() && scale.item<double>() == 1) return total;
  const auto shrink = [&](const at::Tensor& gradient) {
    gradient.mul_(scale.to(gradient.device()));
  };
  std::ranges::for_each(gradients, shrink);
  if (others) std::ranges::for_each(others->copies, shrink);
  return total;
}

}  // namespace shardwise
