#include "shardwise/moe/experts.h"

#include <algorithm>
#include <utility>

#include "shardwise/autograd/nodes.h"
#include "shardwise/device/cpu_allocator.h"
#include "shardwise/dtensor/dtensor.h"
#include "shardwise/dtensor/impl.h"
#include "shardwise/moe/all_to_all.h"
#include "shardwise/moe/tiled.h"

namespace shardwise::moe {
namespace {

// The same weight, whose gradient is summed over `replicas` and divided on its way back.
at::Tensor with_reduced_gradient(const at::Tensor& weight, const std::vector<comm::Group>& replicas,
                                 double divisor) {
  if (replicas.empty() && divisor == 1) return weight;
  const auto reduce = [replicas, divisor](const at::Tensor& gradient) {
    TORCH_CHECK_NOT_IMPLEMENTED(!at::GradMode::is_enabled(),
                                "data-parallel experts have no second derivative");
    const comm::ScopedLabel label("the gradient of replicated experts");
    // The gradient was made for this node alone, so it may be changed in place.
    const at::Tensor& local = dtensor::local_of(gradient);
    for (const comm::Group& group : replicas) group.all_reduce(local, Reduction::kSum);
    if (divisor != 1) local.div_(divisor);
    return gradient;
  };
  return autograd::connect("ReduceExpertGradient", weight,
                           autograd::alias_versioned_by(weight, weight), reduce);
}

// Returns a layout in which no two ranks have the same token: the present one, if it is such.
Layout layout_by_tokens(const at::Tensor& tokens) {
  const auto& [local, mesh, layout, shadow, is_data_parallel] = dtensor::contents_of(tokens);
  Split split = layout.split_or_whole(0, tokens.size(0));
  for (int dim = 0; dim < mesh.ndim(); ++dim) {
    if (!split.has_axis(dim)) split = split.refined({dim, mesh.shape()[dim]});
  }
  return Layout().with(0, std::move(split));
}

}  // namespace

Experts::Experts(Sizes sizes, DeviceMesh expert_mesh, std::string name)
    : sizes_(sizes),
      expert_mesh_(std::move(expert_mesh)),
      name_(std::move(name)),
      pool_(std::make_shared<WeightPool>()) {
  TORCH_CHECK_VALUE(std::min({sizes.hidden, sizes.intermediate, sizes.experts}) > 0,
                    "hidden, intermediate and num_experts must be positive, got ", sizes.hidden,
                    ", ", sizes.intermediate, " and ", sizes.experts);
  TORCH_CHECK_VALUE(expert_mesh_.ndim() == 1, "experts are spread over a 1-D mesh, got ",
                    to_string(expert_mesh_), "; pass a slice of it, or flatten it");
  if (expert_mesh_.device().is_cpu()) cache_cpu_memory();
}

Experts::Experts(const Experts& other) : Experts(other.sizes_, other.expert_mesh_, other.name_) {
  settings = other.settings;
}

at::Tensor Experts::forward(const Inputs& inputs) {
  const auto is_per_token = [&](const at::Tensor& tensor) {
    return tensor.defined() && tensor.dim() == 2 && tensor.size(0) == inputs.tokens.size(0);
  };
  if (is_dtensor(inputs.tokens) && inputs.tokens.dim() == 2 && is_per_token(inputs.choices) &&
      is_per_token(inputs.scales)) {
    return forward_shared_out(inputs);
  }
  Inputs plain = inputs;
  for (at::Tensor* tensor : {&plain.tokens, &plain.choices, &plain.scales}) {
    if (is_dtensor(*tensor)) *tensor = full_tensor(*tensor);
  }
  return forward_local(std::move(plain), settings.replicas, 1);
}

at::Tensor Experts::forward_shared_out(Inputs inputs) {
  const at::Tensor tokens = inputs.tokens;
  const DeviceMesh& mesh = device_mesh_of(tokens);
  std::vector<comm::Group> replicas = settings.replicas;
  int ranks_per_batch = 1;
  for (int dim = 0; dim < mesh.ndim(); ++dim) {
    const comm::Group& group = mesh.group(dim);
    const auto on_expert_mesh = std::ranges::count_if(mesh.slice({&dim, 1}).ranks(), [&](int rank) {
      return std::ranges::count(expert_mesh_.ranks(), rank) > 0;
    });
    TORCH_CHECK_VALUE(on_expert_mesh == 1 || on_expert_mesh == group.size(), name_, " on ",
                      to_string(expert_mesh_), " got tokens on ", to_string(mesh),
                      "; the experts must span each dimension of that wholly, or not at all");
    ranks_per_batch *= static_cast<int>(on_expert_mesh);
    if (on_expert_mesh < group.size()) replicas.push_back(group);
  }

  const Layout layout = layout_by_tokens(tokens);
  for (at::Tensor* tensor : {&inputs.tokens, &inputs.choices, &inputs.scales}) {
    if (!is_dtensor(*tensor)) *tensor = from_local(*tensor, mesh, Layout(), tensor->sizes().vec());
    *tensor = to_local(redistribute(*tensor, mesh, layout));
  }
  const at::Tensor output = forward_local(std::move(inputs), replicas, ranks_per_batch);
  return redistribute(from_local(output, mesh, layout, tokens.sizes().vec()), mesh,
                      dtensor::contents_of(tokens).layout.without_partials());
}

at::Tensor Experts::forward_local(Inputs inputs, const std::vector<comm::Group>& replicas,
                                  int ranks_per_batch) {
  const comm::Group& group = expert_mesh_.group(0);
  const bool is_on_one_host = group.shared_memory(expert_mesh_.device()) != nullptr;
  const bool is_pooled = is_on_one_host && settings.may_pool && group.size() > 1;
  const std::uint64_t call =
      group.backend() == nullptr ? 0 : group.backend()->getSequenceNumberForGroup();
  if (!first_call_) first_call_ = call;
  if (!is_pooled) *pool_ = {};

  const bool needs_pool = is_pooled && problem_with_weights(inputs, sizes_, expert_mesh_).empty() &&
                          !pool_->hold(inputs.gate_up, inputs.down);
  const Routing routing = [&] {
    const comm::ScopedLabel label(c10::str(name_, " #", *first_call_, " of ", sizes_.experts, " x ",
                                           sizes_.hidden, " x ", sizes_.intermediate));
    Routing agreed = route(inputs, sizes_, expert_mesh_, needs_pool, name_);
    if (agreed.needs_pool) pool_->renew(group, inputs.gate_up, inputs.down);
    return agreed;
  }();

  const double divisor =
      settings.gradient_divisor.value_or(static_cast<double>(group.size()) / ranks_per_batch);
  inputs.gate_up = with_reduced_gradient(inputs.gate_up, replicas, divisor);
  inputs.down = with_reduced_gradient(inputs.down, replicas, divisor);
  const at::Tensor output = is_on_one_host
                                ? tiled_experts(inputs, routing, sizes_, expert_mesh_,
                                                is_pooled ? pool_ : nullptr, name_, call)
                                : all_to_all_experts(inputs, routing, expert_mesh_, name_);
  return output.to(inputs.tokens.scalar_type());
}

}  // namespace shardwise::moe
