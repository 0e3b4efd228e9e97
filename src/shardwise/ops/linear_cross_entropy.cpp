// The cross-entropy of a linear layer's output. It takes the labelled rows a chunk at a time and
// makes the gradients right away, so it neither keeps nor recomputes logits.

#include "shardwise/ops/linear_cross_entropy.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include <ATen/OpMathType.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "shardwise/autograd/nodes.h"
#include "shardwise/device/precision.h"
#include "shardwise/device/streams.h"
#include "shardwise/kernels/cross_entropy.h"
#include "shardwise/ops/define.h"
#include "shardwise/ops/head_chunks.h"
#include "shardwise/ops/product.h"
#include "shardwise/ops/row_blocks.h"

namespace shardwise::ops {
namespace {

using autograd::variable_list;
using Wanted = std::array<bool, 3>;

// ATen's ops make copies in fp32, so they take a chunk in slices of this many logits.
constexpr std::int64_t kSlice = 1U << 26U;

// All ranks must cut their rows alike, so they count the classes of the one that has most.
std::int64_t most_classes(std::int64_t own, const ClassShard* shard) {
  return shard != nullptr ? shard->largest_shard : own;
}

// Each op here is a pass over the device's memory, so there are as few as can be.
at::Tensor consume_slice(at::Tensor outputs, const at::Tensor& labels, const LossOptions& options,
                         const ClassShard* shard) {
  at::Tensor logits = widened(outputs);
  const double factor = options.logit_scale / options.softcap.value_or(1);
  if (factor != 1) logits.mul_(factor);
  at::Tensor slopes;
  if (options.softcap) {
    slopes = 1 - logits.tanh_().square();
    logits.mul_(*options.softcap);
  }
  logits = shard == nullptr ? logits.log_softmax(1)
                            : logits.sub_(shard->whole_lse(logits.logsumexp(1)).unsqueeze(1));
  const at::Tensor places = labels.clamp_min(0).unsqueeze(1);
  const at::Tensor is_here = labels.ge(0).unsqueeze(1);
  const at::Tensor at_labels = logits.gather(1, places);
  logits.exp_().scatter_(1, places, at_labels.expm1().where(is_here, at_labels.exp()));
  if (slopes.defined()) logits.mul_(slopes);
  at::mul_out(outputs, logits,
              at::scalar_tensor(options.scale * options.logit_scale, logits.scalar_type()));
  return -at_labels.where(is_here, 0).sum();
}

at::Tensor consume_by_aten(const at::Tensor& outputs, const at::Tensor& labels,
                           const LossOptions& options, const ClassShard* shard) {
  const std::int64_t rows =
      std::max<std::int64_t>(kSlice / most_classes(outputs.size(1), shard), 1);
  std::vector<at::Tensor> losses = outputs.split(rows);
  for (std::size_t i = 0; const at::Tensor& some : labels.split(rows)) {
    losses[i] = consume_slice(losses[i], some, options, shard);
    ++i;
  }
  return at::stack(losses).sum();
}

struct ChunkLoss {
  at::Tensor sum;       // It is not scaled.
  at::Tensor gradient;  // That of the scaled loss by the head's outputs is this times `scale`.
  double scale = 1;
};

// This moves a third of those bytes, by making no copy in fp32. A probability is rounded once, as
// its gradient would be, and that changes a loss far less than the rounding of the logits has.
ChunkLoss loss_in_bf16(const at::Tensor& logits, const at::Tensor& labels, double scale) {
  const at::Tensor places = labels.unsqueeze(1);
  const auto [largest, likeliest] = logits.max(1, /*keepdim=*/true);
  const at::Tensor gradient = logits.softmax(1);
  const at::Tensor lse = widened(largest) - widened(gradient.gather(1, likeliest)).log();
  // Near 1, the label's own probability has lost the digits that the sum of the others has kept.
  const at::Tensor others = gradient.scatter_(1, places, 0).sum(1, /*keepdim=*/true, at::kFloat);
  gradient.scatter_(1, places, others.neg().to(at::kBFloat16));
  const at::Tensor losses =
      at::where(others < 0.5, -others.neg().log1p(), lse - widened(logits.gather(1, places)));
  return {losses.sum(), gradient, scale};
}

// Returns the summed loss, and turns the head's outputs into the scaled loss's gradient.
at::Tensor consume(const at::Tensor& outputs, const at::Tensor& labels, const LossOptions& options,
                   const ClassShard* shard) {
  if (!has_vector_loop(outputs)) return consume_by_aten(outputs, labels, options, shard);
  const auto for_each_row = [&](const auto& compute) {
    at::Tensor results = outputs.new_empty({outputs.size(0)}, at::kDouble);
    for_rows_of_logits(outputs, options.logit_scale, options.softcap,
                       [&](std::int64_t row, const kernels::Logits& logits) {
                         results.mutable_data_ptr<double>()[row] = compute(row, logits);
                       });
    return results;
  };
  at::Tensor lse;
  if (shard != nullptr) {
    lse = shard->whole_lse(for_each_row(
        [](std::int64_t, const kernels::Logits& logits) { return kernels::log_sum_exp(logits); }));
  }
  const auto loss_of = [&](std::int64_t row, const kernels::Logits& logits) {
    return kernels::cross_entropy(logits, labels.const_data_ptr<std::int64_t>()[row], options.scale,
                                  lse.defined() ? lse.const_data_ptr<double>() + row : nullptr);
  };
  return for_each_row(loss_of).sum();
}

ChunkLoss loss_of_chunk(const at::Tensor& outputs, const at::Tensor& labels,
                        const LossOptions& options, const ClassShard* shard) {
  const bool stays_in_bf16 = !outputs.is_cpu() && outputs.dtype() == at::kBFloat16 &&
                             shard == nullptr && options.logit_scale == 1 && !options.softcap;
  if (stays_in_bf16) return loss_in_bf16(outputs, labels, options.scale);
  return {consume(outputs, labels, options, shard), outputs};
}

void check_loss(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& bias,
                const at::Tensor& labels, const LossOptions& options) {
  check_head("linear_cross_entropy", hidden, weight, bias, labels, options.softcap);
  TORCH_CHECK_VALUE(bias.defined() || !options.wanted[2], "a bias of None has no gradient");
}

LossAndGradients loss_shape(const at::Tensor& hidden, const at::Tensor& weight,
                            const std::optional<at::Tensor>& optional_bias,
                            const at::Tensor& labels, double scale,
                            std::optional<std::int64_t> chunk_logits, double logit_scale,
                            std::optional<double> softcap, Wanted wanted) {
  const at::Tensor bias = optional_bias.value_or(at::Tensor());
  check_loss(hidden, weight, bias, labels, {scale, chunk_logits, logit_scale, softcap, wanted});
  return {hidden.new_empty({}, at::toOpMathType(hidden.scalar_type())),
          wanted[0] ? result_like(hidden) : at::Tensor(),
          wanted[1] ? result_like(weight) : at::Tensor(),
          wanted[2] ? result_like(bias) : at::Tensor()};
}

LossAndGradients loss_kernel(const at::Tensor& hidden, const at::Tensor& weight,
                             const std::optional<at::Tensor>& bias, const at::Tensor& labels,
                             double scale, std::optional<std::int64_t> chunk_logits,
                             double logit_scale, std::optional<double> softcap, Wanted wanted) {
  return loss_and_gradients(hidden, weight, bias, labels,
                            {scale, chunk_logits, logit_scale, softcap, wanted});
}

std::pair<at::Tensor, variable_list> call_loss(const variable_list& inputs,
                                               const LossOptions& options) {
  static const auto kOperator =
      find_operator<decltype(loss_kernel)>("shardwise::linear_cross_entropy_with_gradients");
  const BelowAutograd below;
  auto [loss, to_hidden, to_weight, to_bias] =
      kOperator.call(inputs[0], inputs[1], if_defined(inputs[2]), inputs[3], options.scale,
                     options.chunk_logits, options.logit_scale, options.softcap, options.wanted);
  return {loss, {to_hidden, to_weight, to_bias}};
}

// The gradients are given away and not shared, so that autograd may add to them in place. A second
// backward computes them again.
struct LinearCrossEntropyBackward final : torch::autograd::Node {
  using Node::Node;
  std::string name() const override { return "LinearCrossEntropyBackward"; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (torch::autograd::SavedVariable& input : inputs) input.reset_data();
  }

  std::vector<torch::autograd::SavedVariable> inputs;
  LossOptions options{};
  variable_list kept;

 protected:
  variable_list apply(variable_list&& arriving) override {
    const std::scoped_lock lock(mutex_);
    TORCH_CHECK_NOT_IMPLEMENTED(!at::GradMode::is_enabled(),
                                "linear_cross_entropy has no second derivative; call backward "
                                "without create_graph, or leave the model unfused");
    const at::Tensor& factor = arriving[0];
    if (!factor.defined()) return variable_list(num_outputs());
    if (kept.empty()) {
      variable_list unpacked;
      for (const auto& input : inputs) unpacked.push_back(input.unpack());
      kept = call_loss(unpacked, options).second;
    }
    for (at::Tensor& gradient : kept) {
      if (!gradient.defined()) continue;
      // A traced factor has no value to look at, and on an accelerator looking would mean waiting.
      if (at::areAnyTensorSubclassLike({factor, gradient})) {
        gradient = gradient * factor;
      } else if (!factor.is_cpu() || factor.item<double>() != 1) {
        gradient.mul_(factor);
      }
    }
    return std::exchange(kept, {});
  }
};

at::Tensor linear_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight,
                                const std::optional<at::Tensor>& bias, const at::Tensor& labels,
                                double scale, std::optional<std::int64_t> chunk_logits,
                                double logit_scale, std::optional<double> softcap) {
  using torch::autograd::compute_requires_grad;
  const variable_list inputs{hidden, weight, bias.value_or(at::Tensor()), labels};
  refuse_forward_mode("linear_cross_entropy", inputs);
  const LossOptions options{
      scale,
      chunk_logits,
      logit_scale,
      softcap,
      {compute_requires_grad(hidden), compute_requires_grad(weight), compute_requires_grad(bias)}};
  auto [loss, gradients] = call_loss(inputs, options);
  if (options.wanted == Wanted{}) return loss;

  const compat::NodePtr node = compat::make_node<LinearCrossEntropyBackward>(
      torch::autograd::collect_next_edges(hidden, weight, bias));
  auto& backward = static_cast<LinearCrossEntropyBackward&>(*node);
  for (const at::Tensor& input : inputs) backward.inputs.emplace_back(input, /*is_output=*/false);
  backward.options = options;
  backward.kept = std::move(gradients);
  torch::autograd::set_history(loss, node);
  return loss;
}

}  // namespace

LossAndGradients loss_and_gradients(const at::Tensor& hidden, const at::Tensor& weight,
                                    const std::optional<at::Tensor>& bias, const at::Tensor& labels,
                                    const LossOptions& options, const ClassShard* shard) {
  check_loss(hidden, weight, bias.value_or(at::Tensor()), labels, options);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  // The host chooses the rows, so it waits for an accelerator unless the labels are on the CPU.
  const at::Tensor on_host = labels.cpu().flatten();
  at::Tensor labelled = on_host.ne(kIgnoredLabel).nonzero().squeeze(1);
  at::Tensor classes = on_host.index_select(0, labelled);
  const std::int64_t count = shard != nullptr ? shard->all_classes : weight.size(0);
  TORCH_CHECK_INDEX(classes.ge(0).logical_and_(classes.lt(count)).all().item<bool>(),
                    "labels must be from 0 to ", count - 1, " or ", kIgnoredLabel, ", got ",
                    classes.min().item(), " to ", classes.max().item());
  if (shard != nullptr) classes = shard->positions_of(classes);
  labelled = upload(labelled, hidden.device());
  classes = upload(classes, hidden.device());
  const HeadChunks chunks(classes.size(0), most_classes(count, shard), options.chunk_logits,
                          hidden.device());

  // Sums over several chunks are taken in at least fp32.
  const auto [wants_hidden, wants_weight, wants_bias] = options.wanted;
  const at::ScalarType dtype = hidden.scalar_type();
  const at::ScalarType wide = at::toOpMathType(dtype);
  const at::Tensor all_rows = hidden.reshape({labels.numel(), hidden.size(-1)});
  const at::Tensor loss = hidden.new_zeros({}, wide);
  const at::Tensor to_hidden = wants_hidden ? hidden.new_zeros(all_rows.sizes()) : at::Tensor();
  const at::Tensor to_weight =
      wants_weight ? weight.new_empty(weight.sizes(), chunks.count() > 1 ? wide : dtype)
                   : at::Tensor();
  const at::Tensor to_bias = wants_bias ? weight.new_zeros({weight.size(0)}, wide) : at::Tensor();

  for (std::int64_t index = 0; index < chunks.count(); ++index) {
    const auto chunk_of = [&](const at::Tensor& tensor) { return chunks.of(tensor, index); };
    const at::Tensor inputs = all_rows.index_select(0, chunk_of(labelled));
    const auto [sum, gradient, scale] =
        loss_of_chunk(product(inputs, weight.t(), bias), chunk_of(classes), options, shard);
    loss.add_(sum);
    if (wants_hidden)
      to_hidden.index_copy_(0, chunk_of(labelled), product(gradient, weight).mul_(scale));
    if (wants_weight)
      add_product_(to_weight, gradient.t(), inputs, /*beta=*/index == 0 ? 0 : 1, scale);
    if (wants_bias) to_bias.add_(gradient.sum(0, /*keepdim=*/false, wide), scale);
  }
  return {loss.mul_(options.scale), wants_hidden ? to_hidden.view(hidden.sizes()) : to_hidden,
          wants_weight ? to_weight.to(dtype) : to_weight, wants_bias ? to_bias.to(dtype) : to_bias};
}

TORCH_LIBRARY_FRAGMENT(shardwise, library) {
  define_composite(
      library,
      "linear_cross_entropy(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, "
      "float scale, int? chunk_logits=None, *, float logit_scale=1, "
      "float? softcap=None) -> Tensor",
      linear_cross_entropy);
  define(library,
         "linear_cross_entropy_with_gradients(Tensor hidden, Tensor weight, Tensor? bias, "
         "Tensor labels, float scale, int? chunk_logits, float logit_scale, float? softcap, "
         "bool[3] wanted) -> (Tensor, Tensor, Tensor, Tensor)",
         loss_shape, loss_kernel, torch::autograd::autogradNotImplementedFallback());
}

}  // namespace shardwise::ops
