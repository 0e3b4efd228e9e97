// The log-probability that a linear layer's output gives each row's label, with the statistics that
// objectives for preferences and rewards read beside it. A row's weight in the loss is not known
// until backward, so that computes the logits again.

#include <array>
#include <mutex>
#include <tuple>

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "shardwise/autograd/nodes.h"
#include "shardwise/device/precision.h"
#include "shardwise/ops/head_chunks.h"
#include "shardwise/ops/product.h"

namespace shardwise::ops {
namespace {

using autograd::variable_list;
using MaybeTensor = std::optional<at::Tensor>;
// These are in the order of kernels::Prediction.
using Predictions = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor>;
using HeadGradients = std::tuple<at::Tensor, at::Tensor, at::Tensor>;
using Wanted = std::array<bool, 3>;

struct Transform {
  double logit_scale = 1;
  std::optional<double> softcap;

  at::Tensor logits_of(const at::Tensor& outputs) const {
    const at::Tensor scaled = widened(outputs) * logit_scale;
    return softcap ? (scaled / *softcap).tanh() * *softcap : scaled;
  }
};

// Returns a row for each field of kernels::Prediction, with a column for each label.
at::Tensor predict(const at::Tensor& outputs, const at::Tensor& labels,
                   const Transform& transform) {
  if (!has_vector_loop(outputs)) {
    const at::Tensor logits = transform.logits_of(outputs);
    const at::Tensor logs = logits.log_softmax(1);
    return at::stack({logs.gather(1, labels.unsqueeze(1)).squeeze(1), -(logs.exp() * logs).sum(1),
                      (2 * logs).logsumexp(1), logits.mean(1),
                      logits.argmax(1).eq(labels).to(logits.scalar_type())});
  }
  at::Tensor results =
      outputs.new_empty({std::tuple_size_v<Predictions>, labels.size(0)}, at::kDouble);
  auto fields = results.accessor<double, 2>();
  const auto classes = labels.accessor<std::int64_t, 1>();
  for_rows_of_logits(outputs, transform.logit_scale, transform.softcap,
                     [&](std::int64_t row, const kernels::Logits& logits) {
                       const kernels::Prediction found = kernels::predict(logits, classes[row]);
                       fields[0][row] = found.log_prob;
                       fields[1][row] = found.entropy;
                       fields[2][row] = found.log_sum_squares;
                       fields[3][row] = found.mean_logit;
                       fields[4][row] = found.is_top ? 1 : 0;
                     });
  return results;
}

// Turns the head's outputs into their gradient.
void predict_backward(const at::Tensor& outputs, const at::Tensor& labels,
                      const at::Tensor& to_log_probs, const at::Tensor& to_entropy,
                      const Transform& transform) {
  if (!has_vector_loop(outputs)) {
    const at::Tensor logits = transform.logits_of(outputs);
    const at::Tensor logs = logits.log_softmax(1);
    const at::Tensor probabilities = logs.exp();
    const at::Tensor gaps = logs - (probabilities * logs).sum(1, /*keepdim=*/true);
    const at::Tensor gradient =
        -probabilities * (to_log_probs.unsqueeze(1) + (to_entropy.unsqueeze(1) * gaps));
    gradient.scatter_add_(1, labels.unsqueeze(1), to_log_probs.unsqueeze(1));
    if (transform.softcap) gradient.mul_(1 - (logits / *transform.softcap).square());
    outputs.copy_(gradient * transform.logit_scale);
    return;
  }
  const at::Tensor arriving = at::stack({to_log_probs, to_entropy}).to(at::kDouble);
  const auto weights = arriving.accessor<double, 2>();
  const auto classes = labels.accessor<std::int64_t, 1>();
  for_rows_of_logits(outputs, transform.logit_scale, transform.softcap,
                     [&](std::int64_t row, const kernels::Logits& logits) {
                       kernels::predict_backward(logits, classes[row], weights[0][row],
                                                 weights[1][row]);
                     });
}

at::Tensor checked_classes(const at::Tensor& labels, const at::Tensor& weight) {
  TORCH_CHECK_INDEX(labels.ge(0).logical_and_(labels.lt(weight.size(0))).all().item<bool>(),
                    "labels must be from 0 to ", weight.size(0) - 1, ", got ", labels.min().item(),
                    " to ", labels.max().item());
  return labels.flatten().to(weight.device());
}

Predictions log_probs_shape(const at::Tensor& hidden, const at::Tensor& weight,
                            const MaybeTensor& bias, const at::Tensor& labels,
                            std::optional<std::int64_t> /*chunk_logits*/, double /*logit_scale*/,
                            std::optional<double> softcap) {
  check_head("linear_log_probs", hidden, weight, bias.value_or(at::Tensor()), labels, softcap);
  const auto one = [&](at::ScalarType dtype) {
    return hidden.new_empty_symint(labels.sym_sizes(), dtype);
  };
  const at::ScalarType wide = at::toOpMathType(hidden.scalar_type());
  return {one(wide), one(wide), one(wide), one(wide), one(at::kBool)};
}

Predictions log_probs_kernel(const at::Tensor& hidden, const at::Tensor& weight,
                             const MaybeTensor& bias, const at::Tensor& labels,
                             std::optional<std::int64_t> chunk_logits, double logit_scale,
                             std::optional<double> softcap) {
  Predictions results =
      log_probs_shape(hidden, weight, bias, labels, chunk_logits, logit_scale, softcap);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::Tensor classes = checked_classes(labels, weight);
  const at::Tensor rows = hidden.reshape({classes.size(0), hidden.size(-1)});
  const HeadChunks chunks(rows.size(0), weight.size(0), chunk_logits, hidden.device());
  for (std::int64_t index = 0; index < chunks.count(); ++index) {
    const at::Tensor fields = predict(product(chunks.of(rows, index), weight.t(), bias),
                                      chunks.of(classes, index), {logit_scale, softcap});
    std::apply(
        [&](const auto&... result) {
          std::int64_t field = 0;
          (chunks.of(result.view(-1), index).copy_(fields[field++]), ...);
        },
        results);
  }
  return results;
}

HeadGradients backward_shape(const at::Tensor& to_log_probs, const at::Tensor& to_entropy,
                             const at::Tensor& hidden, const at::Tensor& weight,
                             const MaybeTensor& bias, const at::Tensor& labels,
                             std::optional<std::int64_t> /*chunk_logits*/, double /*logit_scale*/,
                             std::optional<double> softcap, Wanted wanted) {
  check_head("linear_log_probs", hidden, weight, bias.value_or(at::Tensor()), labels, softcap);
  TORCH_CHECK_VALUE(bias || !wanted[2], "a bias of None has no gradient");
  TORCH_CHECK_VALUE(to_log_probs.sym_sizes() == labels.sym_sizes() &&
                        to_entropy.sym_sizes() == labels.sym_sizes(),
                    "the gradients must have the labels' shape ", labels.sym_sizes(), ", got ",
                    to_log_probs.sym_sizes(), " and ", to_entropy.sym_sizes());
  return {wanted[0] ? result_like(hidden) : at::Tensor(),
          wanted[1] ? result_like(weight) : at::Tensor(),
          wanted[2] ? result_like(bias.value()) : at::Tensor()};
}

HeadGradients backward_kernel(const at::Tensor& to_log_probs, const at::Tensor& to_entropy,
                              const at::Tensor& hidden, const at::Tensor& weight,
                              const MaybeTensor& bias, const at::Tensor& labels,
                              std::optional<std::int64_t> chunk_logits, double logit_scale,
                              std::optional<double> softcap, Wanted wanted) {
  const auto [to_hidden, to_weight, to_bias] =
      backward_shape(to_log_probs, to_entropy, hidden, weight, bias, labels, chunk_logits,
                     logit_scale, softcap, wanted);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::Tensor classes = checked_classes(labels, weight);
  const at::Tensor rows = hidden.reshape({classes.size(0), hidden.size(-1)});
  const HeadChunks chunks(rows.size(0), weight.size(0), chunk_logits, hidden.device());
  // Sums over several chunks are taken in at least fp32.
  const at::ScalarType wide = at::toOpMathType(hidden.scalar_type());
  const at::Tensor weight_sum =
      wanted[1] && chunks.count() > 1 ? weight.new_empty(weight.sizes(), wide) : to_weight;
  const at::Tensor bias_sum = weight.new_zeros({weight.size(0)}, wide);

  for (std::int64_t index = 0; index < chunks.count(); ++index) {
    const auto chunk_of = [&](const at::Tensor& tensor) { return chunks.of(tensor, index); };
    const at::Tensor gradient = product(chunk_of(rows), weight.t(), bias);
    predict_backward(gradient, chunk_of(classes), chunk_of(to_log_probs.flatten()),
                     chunk_of(to_entropy.flatten()), {logit_scale, softcap});
    if (wanted[0]) chunk_of(to_hidden.view(rows.sizes())).copy_(product(gradient, weight));
    if (wanted[1])
      add_product_(weight_sum, gradient.t(), chunk_of(rows), /*beta=*/index == 0 ? 0 : 1);
    if (wanted[2]) bias_sum.add_(gradient.sum(0, /*keepdim=*/false, wide));
  }
  return {to_hidden, wanted[1] ? to_weight.copy_(weight_sum) : to_weight,
          wanted[2] ? to_bias.copy_(bias_sum) : to_bias};
}

struct LinearLogProbsBackward final : torch::autograd::Node {
  using Node::Node;
  std::string name() const override { return "LinearLogProbsBackward"; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (torch::autograd::SavedVariable& input : inputs) input.reset_data();
  }

  std::vector<torch::autograd::SavedVariable> inputs;
  std::optional<std::int64_t> chunk_logits;
  Transform transform;

 protected:
  variable_list apply(variable_list&& arriving) override {
    static const auto kOperator =
        find_operator<decltype(backward_kernel)>("shardwise::linear_log_probs_backward");
    const std::scoped_lock lock(mutex_);
    TORCH_CHECK_NOT_IMPLEMENTED(!at::GradMode::is_enabled(),
                                "linear_log_probs has no second derivative; call backward without "
                                "create_graph, or leave the model unfused");
    const at::Tensor& any = arriving[0].defined() ? arriving[0] : arriving[1];
    if (!any.defined()) return variable_list(num_outputs());
    const auto or_zeros = [&](const at::Tensor& one) {
      return one.defined() ? one : at::zeros_like(any);
    };
    const auto [to_hidden, to_weight, to_bias] =
        kOperator.call(or_zeros(arriving[0]), or_zeros(arriving[1]), inputs[0].unpack(),
                       inputs[1].unpack(), if_defined(inputs[2].unpack()), inputs[3].unpack(),
                       chunk_logits, transform.logit_scale, transform.softcap,
                       {task_should_compute_output(0), task_should_compute_output(1),
                        task_should_compute_output(2)});
    return {to_hidden, to_weight, to_bias};
  }
};

Predictions log_probs_autograd(const at::Tensor& hidden, const at::Tensor& weight,
                               const MaybeTensor& bias, const at::Tensor& labels,
                               std::optional<std::int64_t> chunk_logits, double logit_scale,
                               std::optional<double> softcap) {
  static const auto kOperator =
      find_operator<decltype(log_probs_kernel)>("shardwise::linear_log_probs");
  const variable_list inputs{hidden, weight, bias.value_or(at::Tensor()), labels};
  refuse_forward_mode("linear_log_probs", inputs);
  Predictions results = [&] {
    const BelowAutograd below;
    return kOperator.call(hidden, weight, bias, labels, chunk_logits, logit_scale, softcap);
  }();
  if (!torch::autograd::compute_requires_grad(inputs)) return results;

  const compat::NodePtr node = compat::make_node<LinearLogProbsBackward>(
      torch::autograd::collect_next_edges(hidden, weight, bias));
  auto& backward = static_cast<LinearLogProbsBackward&>(*node);
  for (const at::Tensor& input : inputs) backward.inputs.emplace_back(input, /*is_output=*/false);
  backward.chunk_logits = chunk_logits;
  backward.transform = {logit_scale, softcap};
  torch::autograd::set_history(std::get<0>(results), node);
  torch::autograd::set_history(std::get<1>(results), node);
  return results;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwise, library) {
  define(library,
         "linear_log_probs(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, "
         "int? chunk_logits=None, *, float logit_scale=1, float? softcap=None) "
         "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
         log_probs_shape, log_probs_kernel, &log_probs_autograd);
  define(library,
         "linear_log_probs_backward(Tensor to_log_probs, Tensor to_entropy, Tensor hidden, "
         "Tensor weight, Tensor? bias, Tensor labels, int? chunk_logits, float logit_scale, "
         "float? softcap, bool[3] wanted) -> (Tensor, Tensor, Tensor)",
         backward_shape, backward_kernel, torch::autograd::autogradNotImplementedFallback());
}

}  // namespace shardwise::ops
