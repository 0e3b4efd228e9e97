#include "shardwise/optim/adamw.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include <ATen/Functions.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include "shardwise/kernels/adamw.h"
#include "shardwise/optim/journaled.h"
#include "shardwise/optim/shards.h"

namespace shardwise::optim {
namespace {

// The fused kernel walks memory and ignores strides.
constexpr auto kFormat = at::MemoryFormat::Contiguous;

kernels::AdamWFactors factors_for(const AdamWOptions& options, const at::Tensor& step) {
  return {options.lr,  options.beta1,        options.beta2,
          options.eps, options.weight_decay, *step.const_data_ptr<float>()};
}

bool has_own_kernel(const at::Tensor& shard, const AdamWOptions& options) {
  return shard.is_cpu() && shard.dtype() == at::kFloat && !options.amsgrad && !options.maximize;
}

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
    if (has_own_kernel(parameters_.front(), options)) {
      for (std::size_t i = 0; i < steps_.size(); ++i) run_own_kernel(i, options);
    } else {
      at::_fused_adamw_(parameters_, gradients_, exp_avgs_, exp_avg_sqs_, max_exp_avg_sqs_, steps_,
                        options.lr, options.beta1, options.beta2, options.weight_decay, options.eps,
                        options.amsgrad, options.maximize);
    }
    for (const Weight& weight : weights_) weight.commit();
    for (const WritableShard& moment : moments_) moment.commit();
    *this = {};
  }

 private:
  static at::Tensor as_real(const at::Tensor& shard) {
    return shard.is_complex() ? at::view_as_real(shard) : shard;
  }

  void run_own_kernel(std::size_t i, const AdamWOptions& options) const {
    const kernels::AdamWFactors factors = factors_for(options, steps_[i]);
    auto* weight = parameters_[i].mutable_data_ptr<float>();
    auto* mean = exp_avgs_[i].mutable_data_ptr<float>();
    auto* mean_square = exp_avg_sqs_[i].mutable_data_ptr<float>();
    const auto* gradient = gradients_[i].const_data_ptr<float>();
    at::parallel_for(0, parameters_[i].numel(), at::internal::GRAIN_SIZE,
                     [&](std::int64_t first, std::int64_t last) {
                       kernels::adamw(weight + first, mean + first, mean_square + first,
                                      gradient + first, last - first, factors);
                     });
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

using JournalPiece = recovery::Journal::Piece;

float* floats_in(const JournalPiece& piece) { return reinterpret_cast<float*>(piece.bytes.data()); }

std::size_t count_in(const JournalPiece& piece) { return piece.bytes.size() / sizeof(float); }

void check_journaled(const AdamWEntry& entry, const AdamWOptions& options) {
  TORCH_CHECK_VALUE(has_own_kernel(entry.parameter, options),
                    "AdamW under a journal takes fp32 on the CPU, without amsgrad or maximize");
}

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

void adamw_update_state(std::span<const AdamWEntry> entries, const AdamWOptions& options,
                        recovery::Journal& journal) {
  const at::NoGradGuard no_grad;
  const comm::OptimizerPhase phase;
  for (const AdamWEntry& entry : entries) {
    if (!entry.gradient.defined()) continue;
    const AdamWState& state = entry.state;
    check_journaled(entry, options);
    check_inputs("AdamW", entry.parameter, entry.gradient, {state.exp_avg, state.exp_avg_sq}, {});
    const at::Tensor shard = shard_of(entry.gradient, entry.parameter).to(at::kFloat).contiguous();
    const JournalPiece& counter = pieces_of(journal, state.step).front();
    journal.update(0, counter, [&] { *floats_in(counter) += 1; });

    const kernels::AdamWFactors factors = factors_for(options, state.step);
    const auto means = pieces_of(journal, state.exp_avg);
    const auto squares = pieces_of(journal, state.exp_avg_sq);
    const auto* gradients = shard.const_data_ptr<float>();
    share_among_writers(journal, means.size(), [&](int writer, std::size_t i) {
      const float* gradient = gradients + (means[i].offset / sizeof(float));
      const std::size_t count = count_in(means[i]);
      journal.update(writer, means[i],
                     [&] { kernels::adamw_mean(floats_in(means[i]), gradient, count, factors); });
      journal.update(writer, squares[i], [&] {
        kernels::adamw_mean_square(floats_in(squares[i]), gradient, count, factors);
      });
    });
  }
}

void adamw_update_weights(std::span<const AdamWEntry> entries, const AdamWOptions& options,
                          recovery::Journal& journal) {
  for (const AdamWEntry& entry : entries) {
    check_journaled(entry, options);
    const kernels::AdamWFactors factors = factors_for(options, entry.state.step);
    const auto weights = pieces_of(journal, entry.parameter);
    const auto means = pieces_of(journal, entry.state.exp_avg);
    const auto squares = pieces_of(journal, entry.state.exp_avg_sq);
    share_among_writers(journal, weights.size(), [&](int writer, std::size_t i) {
      journal.update(writer, weights[i], [&] {
        kernels::adamw_weight(floats_in(weights[i]), floats_in(means[i]), floats_in(squares[i]),
                              count_in(weights[i]), factors);
      });
    });
    entry.parameter.unsafeGetTensorImpl()->bump_version();
  }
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
