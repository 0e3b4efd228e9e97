#include "shardwise/moe/tiled.h"

#include <array>
#include <utility>

#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "shardwise/autograd/nodes.h"
#include "shardwise/device/memory.h"
#include "shardwise/dtensor/impl.h"
#include "shardwise/moe/pass.h"

namespace shardwise::moe {
namespace {

using torch::autograd::variable_list;

// The inputs of the node, which it saves in this order, and then the projections.
enum Slot : std::uint8_t { kTokens, kScales, kGateUp, kDown, kProjections };

Operands operands_of(const variable_list& inputs, const Call& call, const WeightPool* pool) {
  const at::Tensor& gate_up = inputs[kGateUp];
  const at::Tensor& down = inputs[kDown];
  if (pool != nullptr) {
    return {inputs[kTokens], inputs[kScales], pool->gate_up(gate_up), pool->down(down)};
  }
  return {inputs[kTokens], inputs[kScales], dtensor::local_of(gate_up), dtensor::local_of(down),
          call.demand.experts_of(call.group.rank()).start};
}

at::Tensor gradient_like(const at::Tensor& weight, const at::Tensor& local) {
  if (!local.defined()) return {};
  const dtensor::Contents& contents = dtensor::contents_of(weight);
  return dtensor::wrap({local.to(weight.dtype()), contents.mesh, contents.layout},
                       dtensor::Geometry::dense(weight.sizes()));
}

class ExpertsBackward final : public torch::autograd::Node {
 public:
  ExpertsBackward(Call call, std::uint64_t call_number, std::shared_ptr<WeightPool> pool,
                  variable_list inputs, const at::Tensor& projections)
      : Node(torch::autograd::collect_next_edges(inputs)),
        call_(std::move(call)),
        call_number_(call_number),
        pool_(std::move(pool)) {
    inputs.push_back(projections);
    saved_.reserve(inputs.size());
    for (const at::Tensor& input : inputs) saved_.emplace_back(input, /*is_output=*/false);
  }

  std::string name() const override { return "FusedExpertsBackward"; }

  void release_variables() override {
    for (auto& variable : saved_) variable.reset_data();
  }

 protected:
  variable_list apply(variable_list&& gradients) override {
    TORCH_CHECK_NOT_IMPLEMENTED(!at::GradMode::is_enabled(), call_.layer,
                                " has no second derivative; call backward without create_graph");
    variable_list saved;
    for (const auto& variable : saved_) saved.push_back(variable.unpack());
    TORCH_CHECK(!pool_ || pool_->hold(saved[kGateUp], saved[kDown]), "the weights of ", call_.layer,
                " changed their dtype between forward and backward");
    const at::Tensor gradient =
        gradients[0].defined() ? gradients[0] : at::zeros(saved[kTokens].sizes(), call_.dtype);

    const tasks::Wanted wanted = agree_on_wanted();
    const Operands found = run_backward(call_, operands_of(saved, call_, pool_.get()),
                                        saved[kProjections], gradient, wanted);
    return {found.tokens, found.scales, gradient_like(saved[kGateUp], found.gate_up),
            gradient_like(saved[kDown], found.down)};
  }

 private:
  // A rank computes for the others too, so it must know which gradients they want. This is also the
  // fence before the pass.
  tasks::Wanted agree_on_wanted() const {
    const auto is_wanted = [&](Slot slot) {
      return std::int64_t{task_should_compute_output(slot)};
    };
    const at::Tensor flags = at::tensor({is_wanted(kTokens), is_wanted(kGateUp), is_wanted(kDown)});
    const comm::ScopedLabel label(
        c10::str("the backward of ", call_.layer, " from call ", call_number_));
    call_.group.all_reduce(flags, Reduction::kMax);
    const auto agreed = values_of(flags);
    return {agreed[0] != 0, agreed[1] != 0, agreed[2] != 0};
  }

  Call call_;
  std::uint64_t call_number_;
  std::shared_ptr<WeightPool> pool_;
  std::vector<torch::autograd::SavedVariable> saved_;
};

}  // namespace

// `hold` and `renew` leave inference mode, since a parameter must not get an inference tensor for
// its shard.
bool WeightPool::hold(const at::Tensor& gate_up, const at::Tensor& down) {
  if (places_.empty() || !places_[0].fits(gate_up) || !places_[1].fits(down)) return false;
  const c10::InferenceMode lasting(false);
  places_[0].hold(gate_up);
  places_[1].hold(down);
  return true;
}

void WeightPool::renew(const comm::Group& group, const at::Tensor& gate_up,
                       const at::Tensor& down) {
  const c10::InferenceMode lasting(false);
  places_ = dtensor::Pooled::create(group, std::array{gate_up, down},
                                    std::array{gate_up.sizes().vec(), down.sizes().vec()});
  group.barrier();
}

at::Tensor WeightPool::whole(std::size_t index, const at::Tensor& held) const {
  return tensor_over(places_[index].whole(), held.sizes(), held.scalar_type());
}

at::Tensor tiled_experts(const Inputs& inputs, const Routing& routing, const Sizes& sizes,
                         const DeviceMesh& expert_mesh, std::shared_ptr<WeightPool> pool,
                         std::string layer, std::uint64_t call_number) {
  const comm::Group& group = expert_mesh.group(0);
  std::vector<std::int64_t> starts;
  starts.reserve(sizes.experts);
  for (std::int64_t expert = 0; expert < sizes.experts; ++expert) {
    starts.push_back(routing.demand.rows_of(expert, group.rank()).start);
  }
  Call call{std::move(layer),
            group,
            sizes,
            routing.dtype,
            routing.demand,
            tiling::plan(routing.demand, /*may_lend=*/pool != nullptr),
            number_choices(routing.choices, std::move(starts))};

  variable_list differentiable{inputs.tokens, inputs.scales, inputs.gate_up, inputs.down};
  const at::Tensor projections =
      routing.needs_gradient
          ? at::empty({call.tiling.loads[group.rank()], 2 * sizes.intermediate}, call.dtype)
          : at::Tensor();
  at::Tensor output = run_forward(call, operands_of(differentiable, call, pool.get()), projections);
  // Saving comes last: recomputation may end the forward there, with an exception.
  if (routing.needs_gradient) {
    torch::autograd::set_history(
        output, compat::make_node<ExpertsBackward>(std::move(call), call_number, std::move(pool),
                                                   std::move(differentiable), projections));
  }
  return output;
}

}  // namespace shardwise::moe
