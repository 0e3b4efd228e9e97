#include "shardwise/optim/adamw.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include <ATen/Functions.h>

#include "shardwise/optim/shards.h"

namespace shardwise::optim {
namespace {

// The fused kernel walks memory and ignores strides.
constexpr auto kFormat = at::MemoryFormat::Contiguous;

// The local tensors of parameters that one fused call can take: same device and dtype.
class Batch {
 public:
  void add(const AdamWEntry& entry, bool amsgrad) {
    const auto& [parameter, gradient, state] = entry;
    const at::Tensor& values = weights_.emplace_back(parameter, state.master, kFormat).values();
    parameters_.push_back(as_real(values));
    const at::Tensor shard = shard_of(gradient, parameter);
    gradients_.push_back(as_real(shard.to(values.scalar_type()).resolve_conj().contiguous()));
    if (shard.dtype() != values.dtype()) converted_bytes_ += values.nbytes();
    const auto writable = [&](const at::Tensor& moment) {
      return as_real(moments_.emplace_back(moment, entry.parameter, kFormat).values());
    };
    exp_avgs_.push_back(writable(state.exp_avg));
    exp_avg_sqs_.push_back(writable(state.exp_avg_sq));
    if (amsgrad) max_exp_avg_sqs_.push_back(writable(state.max_exp_avg_sq));
    steps_.push_back(state.step);
  }

  // Bounds the memory that widened gradients take.
  bool is_full() const { return converted_bytes_ >= (std::size_t{32} << 20U); }

  void run(const AdamWOptions& options) {
    if (steps_.empty()) return;
    at::_foreach_add_(steps_, 1);
    // Counters that were loaded from torch.optim.AdamW are on the CPU.
    for (at::Tensor& step : steps_) step = step.to(parameters_.front().device(), at::kFloat);
    at::_fused_adamw_(parameters_, gradients_, exp_avgs_, exp_avg_sqs_, max_exp_avg_sqs_, steps_,
                      options.lr, options.beta1, options.beta2, options.weight_decay, options.eps,
                      options.amsgrad, options.maximize);
    for (const Weight& weight : weights_) weight.commit();
    for (const WritableShard& moment : moments_) moment.commit();
    *this = {};
  }

 private:
  static at::Tensor as_real(const at::Tensor& shard) {
    return shard.is_complex() ? at::view_as_real(shard) : shard;
  }

  std::vector<Weight> weights_;
  std::vector<WritableShard> moments_;
  std::size_t converted_bytes_ = 0;

  std::vector<at::Tensor> parameters_;
  std::vector<at::Tensor> gradients_;
  std::vector<at::Tensor> exp_avgs_;
  std::vector<at::Tensor> exp_avg_sqs_;
  std::vector<at::Tensor> max_exp_avg_sqs_;
  std::vector<at::Tensor> steps_;
};

}  // namespace

void AdamWState::complete(const at::Tensor& parameter, bool amsgrad) {
  if (!step.defined())
    step = at::zeros({}, at::TensorOptions(at::kFloat).device(parameter.device()));
  if (!exp_avg.defined()) exp_avg = zero_state(parameter);
  if (!exp_avg_sq.defined()) exp_avg_sq = zero_state(parameter);
  if (amsgrad && !max_exp_avg_sq.defined()) max_exp_avg_sq = zero_state(parameter);
  complete_master(master, parameter);
}

void adamw_step(std::span<const AdamWEntry> entries, const AdamWOptions& options) {
  const at::NoGradGuard no_grad;
  const comm::OptimizerPhase phase;
  // Everything is checked before anything is changed.
  for (const auto& [parameter, gradient, state] : entries) {
    if (!gradient.defined()) continue;
    const at::Tensor& largest = options.amsgrad ? state.max_exp_avg_sq : state.exp_avg_sq;
    check_inputs("AdamW", parameter, gradient, {state.exp_avg, state.exp_avg_sq, largest},
                 state.master);
  }
  std::map<std::tuple<at::DeviceType, at::DeviceIndex, at::ScalarType>, Batch> batches;
  for (const AdamWEntry& entry : entries) {
    if (!entry.gradient.defined()) continue;
    const at::Device device = entry.parameter.device();
    Batch& batch = batches[{device.type(), device.index(), entry.state.exp_avg.scalar_type()}];
    batch.add(entry, options.amsgrad);
    if (batch.is_full()) batch.run(options);
  }
  for (auto& [kind, batch] : batches) batch.run(options);
}

AdamW::AdamW(const std::vector<at::Tensor>& parameters, AdamWOptions options) : options(options) {
  for (const at::Tensor& parameter : parameters) {
    const auto is_tied = [&](const AdamWEntry& entry) {
      return entry.parameter.is_same(parameter);
    };
    if (std::ranges::none_of(entries_, is_tied)) entries_.push_back({parameter, {}, {}});
  }
}

void AdamW::step() {
  std::vector<AdamWEntry> due;
  for (auto& [parameter, gradient, state] : entries_) {
    if (!parameter.grad().defined()) continue;
    state.complete(parameter, options.amsgrad);
    due.push_back({parameter, parameter.grad(), state});
  }
  adamw_step(due, options);
}

void AdamW::zero_grad() {
  for (const AdamWEntry& entry : entries_) entry.parameter.mutable_grad().reset();
}

}  // namespace shardwise::optim
