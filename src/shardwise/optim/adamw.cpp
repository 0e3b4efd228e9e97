#include "shardwise/optim/adamw.h"

#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "shardwise/optim/shards.h"

namespace shardwise::optim {
namespace {

// The local tensors of parameters that one fused call can take: same device and dtype.
class Batch {
 public:
  void add(const at::Tensor& parameter, const AdamWState& state) {
    const Layout layout = layout_of(parameter).without_partials();
    parameters_.push_back(writable(parameter, layout, parameter));
    gradients_.push_back(flat(shard_of(parameter.grad(), layout, parameter)));
    exp_avgs_.push_back(writable(state.exp_avg, layout, parameter));
    exp_avg_sqs_.push_back(writable(state.exp_avg_sq, layout, parameter));
    if (state.max_exp_avg_sq.defined()) {
      max_exp_avg_sqs_.push_back(writable(state.max_exp_avg_sq, layout, parameter));
    }
    steps_.push_back(state.step);
  }

  void run(const AdamWOptions& options) {
    at::_foreach_add_(steps_, 1);
    // Counters that were loaded from torch.optim.AdamW are on the CPU.
    for (at::Tensor& step : steps_) step = step.to(parameters_.front().device(), at::kFloat);
    at::_fused_adamw_(parameters_, gradients_, exp_avgs_, exp_avg_sqs_,
                      options.amsgrad ? at::TensorList(max_exp_avg_sqs_) : at::TensorList(), steps_,
                      options.lr, options.beta1, options.beta2, options.weight_decay, options.eps,
                      options.amsgrad, options.maximize);
    for (const Copy& copy : copies_) {
      if (dtensor::impl_of(copy.original) == nullptr && copy.layout.is_replicated()) {
        copy.original.copy_(copy.shard);
      } else {
        copy.original.copy_(
            dtensor::wrap({copy.shard, dtensor::contents_of(copy.model).mesh, copy.layout},
                          dtensor::Geometry::dense(copy.original.sizes())));
      }
    }
  }

 private:
  // A shard that could not be updated in place.
  struct Copy {
    at::Tensor original;
    at::Tensor shard;
    Layout layout;
    at::Tensor model;
  };

  // The fused kernel walks memory and ignores strides.
  static at::Tensor flat(const at::Tensor& shard) {
    return shard.is_complex() ? at::view_as_real(shard.resolve_conj().contiguous())
                              : shard.contiguous();
  }

  at::Tensor writable(const at::Tensor& tensor, const Layout& layout, const at::Tensor& model) {
    TORCH_CHECK_VALUE(tensor.sizes() == model.sizes() && tensor.dtype() == model.dtype(),
                      "AdamW's state has shape ", tensor.sizes(), " and dtype ", tensor.dtype(),
                      ", but its parameter has ", model.sizes(), " and ", model.dtype(),
                      "; create the optimizer after converting the model");
    note_write(tensor);
    const at::Tensor shard = shard_of(tensor, layout, model);
    if (shard.is_contiguous() && layout_of(tensor) == layout) return flat(shard);
    copies_.push_back({tensor, shard.clone(at::MemoryFormat::Contiguous), layout, model});
    return flat(copies_.back().shard);
  }

  std::vector<at::Tensor> parameters_;
  std::vector<at::Tensor> gradients_;
  std::vector<at::Tensor> exp_avgs_;
  std::vector<at::Tensor> exp_avg_sqs_;
  std::vector<at::Tensor> max_exp_avg_sqs_;
  std::vector<at::Tensor> steps_;
  std::vector<Copy> copies_;
};

}  // namespace

AdamWState AdamWState::initial(const at::Tensor& parameter, bool amsgrad) {
  return {.step = at::zeros({}, at::TensorOptions(at::kFloat).device(parameter.device())),
          .exp_avg = at::zeros_like(parameter),
          .exp_avg_sq = at::zeros_like(parameter),
          .max_exp_avg_sq = amsgrad ? at::zeros_like(parameter) : at::Tensor()};
}

void adamw_step(std::span<const at::Tensor> parameters, std::span<const AdamWState> states,
                const AdamWOptions& options) {
  TORCH_CHECK_VALUE(parameters.size() == states.size(), "got ", parameters.size(),
                    " parameters but ", states.size(), " states");
  const at::NoGradGuard no_grad;
  // Everything is checked before anything is changed.
  std::map<std::tuple<at::DeviceType, at::DeviceIndex, at::ScalarType>, Batch> batches;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& parameter = parameters[i];
    if (!parameter.grad().defined()) continue;
    TORCH_CHECK_VALUE(parameter.grad().layout() == at::kStrided,
                      "AdamW takes no sparse gradients; use torch.optim.SparseAdam for them");
    TORCH_CHECK_VALUE(parameter.grad().dtype() == parameter.dtype(), "a parameter of dtype ",
                      parameter.dtype(), " has a gradient of dtype ", parameter.grad().dtype(),
                      "; AdamW needs them equal");
    TORCH_CHECK_VALUE(!options.amsgrad || states[i].max_exp_avg_sq.defined(),
                      "amsgrad was switched on after the first step; create a new optimizer");
    batches[{parameter.device().type(), parameter.device().index(), parameter.scalar_type()}].add(
        parameter, states[i]);
  }
  for (auto& [kind, batch] : batches) batch.run(options);
}

}  // namespace shardwise::optim
