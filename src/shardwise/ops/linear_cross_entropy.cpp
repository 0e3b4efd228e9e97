// The cross-entropy of a linear layer's output. It takes the labelled rows a chunk at a time and
// makes the gradients right away, so it neither keeps nor recomputes logits.

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/functions/utils.h>

#include "shardwise/autograd/nodes.h"
#include "shardwise/kernels/layers.h"
#include "shardwise/ops/define.h"
#include "shardwise/ops/product.h"
#include "shardwise/ops/row_blocks.h"

namespace shardwise::ops {
namespace {

constexpr std::int64_t kIgnoredLabel = -100;

// The loss, and the gradients of the hidden states, the weight and the bias. A gradient is
// undefined unless it is wanted.
using LossAndGradients = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>;
using Wanted = std::array<bool, 3>;

// Returns the summed loss, and turns the logits into its gradient times `scale`.
at::Tensor consume_logits(const at::Tensor& logits, const at::Tensor& labels, double scale) {
  if (!has_vector_loop(logits)) {
    at::Tensor odds = logits.log_softmax(1, at::toOpMathType(logits.scalar_type()));
    const at::Tensor places = labels.unsqueeze(1);
    const at::Tensor at_labels = odds.gather(1, places);
    logits.copy_(odds.exp_().scatter_(1, places, at_labels.expm1()).mul_(scale));
    return -at_labels.sum();
  }
  const at::Tensor losses = logits.new_empty({logits.size(0)}, at::kDouble);
  auto* const rows = static_cast<std::byte*>(logits.mutable_data_ptr());
  const std::int64_t width = logits.size(1);
  at::parallel_for(0, logits.size(0), 1, [&](std::int64_t first, std::int64_t last) {
    kernels::cross_entropy(losses.mutable_data_ptr<double>() + first,
                           rows + (first * width * logits.element_size()),
                           labels.const_data_ptr<std::int64_t>() + first, scale,
                           {last - first, width, loop_dtype(logits.scalar_type()).value()});
  });
  return losses.sum();
}

void check_loss(const at::Tensor& hidden, const at::Tensor& weight, const at::Tensor& bias,
                const at::Tensor& labels, Wanted wanted) {
  check_floats("linear_cross_entropy", hidden, {weight, bias});
  TORCH_CHECK_VALUE(hidden.dim() > 0 && weight.dim() == 2 && weight.sym_size(0) > 0 &&
                        weight.sym_size(1) == hidden.sym_size(-1) &&
                        labels.sym_sizes() == hidden.sym_sizes().slice(0, hidden.dim() - 1),
                    "linear_cross_entropy takes [..., features], [classes, features] and labels "
                    "[...], got ",
                    hidden.sym_sizes(), ", ", weight.sym_sizes(), " and ", labels.sym_sizes());
  TORCH_CHECK_TYPE(labels.scalar_type() == at::kLong, "labels must be int64, got ", labels.dtype());
  TORCH_CHECK_VALUE(labels.device() == hidden.device(), "labels must be on ", hidden.device(),
                    ", got ", labels.device());
  TORCH_CHECK_VALUE(bias.defined() || !wanted[2], "a bias of None has no gradient");
}

LossAndGradients loss_shape(const at::Tensor& hidden, const at::Tensor& weight,
                            const std::optional<at::Tensor>& optional_bias,
                            const at::Tensor& labels, double /*scale*/,
                            std::int64_t /*chunk_logits*/, Wanted wanted) {
  const at::Tensor bias = optional_bias.value_or(at::Tensor());
  check_loss(hidden, weight, bias, labels, wanted);
  return {hidden.new_empty({}, at::toOpMathType(hidden.scalar_type())),
          wanted[0] ? result_like(hidden) : at::Tensor(),
          wanted[1] ? result_like(weight) : at::Tensor(),
          wanted[2] ? result_like(bias) : at::Tensor()};
}

LossAndGradients loss_kernel(const at::Tensor& hidden, const at::Tensor& weight,
                             const std::optional<at::Tensor>& bias, const at::Tensor& labels,
                             double scale, std::int64_t chunk_logits, Wanted wanted) {
  check_loss(hidden, weight, bias.value_or(at::Tensor()), labels, wanted);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::Tensor labelled = labels.flatten().ne(kIgnoredLabel).nonzero().squeeze(1);
  const at::Tensor classes = labels.flatten().index_select(0, labelled);
  TORCH_CHECK_INDEX(classes.ge(0).logical_and_(classes.lt(weight.size(0))).all().item<bool>(),
                    "labels must be from 0 to ", weight.size(0) - 1, " or ", kIgnoredLabel,
                    ", got ", classes.min().item(), " to ", classes.max().item());
  const std::int64_t rows = classes.size(0);
  const std::int64_t most = std::max<std::int64_t>(chunk_logits / weight.size(0), 1);
  const std::int64_t chunks = std::max<std::int64_t>(at::divup(rows, most), 1);

  // Sums over several chunks are taken in at least fp32.
  const at::ScalarType dtype = hidden.scalar_type();
  const at::ScalarType wide = at::toOpMathType(dtype);
  const at::Tensor all_rows = hidden.reshape({labels.numel(), hidden.size(-1)});
  const at::Tensor loss = hidden.new_zeros({}, wide);
  const at::Tensor to_hidden = wanted[0] ? hidden.new_zeros(all_rows.sizes()) : at::Tensor();
  const at::Tensor to_weight =
      wanted[1] ? weight.new_empty(weight.sizes(), chunks > 1 ? wide : dtype) : at::Tensor();
  const at::Tensor to_bias = wanted[2] ? weight.new_zeros({weight.size(0)}, wide) : at::Tensor();

  for (std::int64_t index = 0; index < chunks; ++index) {
    const auto chunk_of = [&](const at::Tensor& tensor) {
      return tensor.slice(0, index * rows / chunks, (index + 1) * rows / chunks);
    };
    const at::Tensor inputs = all_rows.index_select(0, chunk_of(labelled));
    const at::Tensor logits = product(inputs, weight.t(), bias);
    loss.add_(consume_logits(logits, chunk_of(classes), scale));
    if (wanted[0]) to_hidden.index_copy_(0, chunk_of(labelled), product(logits, weight));
    if (wanted[1]) add_product_(to_weight, logits.t(), inputs, /*beta=*/index == 0 ? 0 : 1);
    if (wanted[2]) to_bias.add_(logits.sum(0, /*keepdim=*/false, wide));
  }
  return {loss.mul_(scale), wanted[0] ? to_hidden.view(hidden.sizes()) : to_hidden,
          wanted[1] ? to_weight.to(dtype) : to_weight, wanted[2] ? to_bias.to(dtype) : to_bias};
}

// The gradients are given away and not shared, so that autograd may add to them in place.
autograd::Backward giving_away(autograd::variable_list gradients) {
  return [kept = std::move(gradients)](const autograd::variable_list& arriving) mutable {
    TORCH_CHECK_NOT_IMPLEMENTED(!kept.empty() && !at::GradMode::is_enabled(),
                                "linear_cross_entropy has one backward, without create_graph");
    const at::Tensor& factor = arriving[0];
    if (!factor.defined()) return autograd::variable_list(kept.size());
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
  };
}

at::Tensor linear_cross_entropy(const at::Tensor& hidden, const at::Tensor& weight,
                                const std::optional<at::Tensor>& bias, const at::Tensor& labels,
                                double scale, std::int64_t chunk_logits) {
  using torch::autograd::compute_requires_grad;
  static const auto kOperator =
      find_operator<decltype(loss_kernel)>("shardwise::linear_cross_entropy_with_gradients");
  const Wanted wanted{compute_requires_grad(hidden), compute_requires_grad(weight),
                      compute_requires_grad(bias)};
  auto [loss, to_hidden, to_weight, to_bias] = [&] {
    const BelowAutograd below;
    return kOperator.call(hidden, weight, bias, labels, scale, chunk_logits, wanted);
  }();
  if (wanted != Wanted{}) {
    torch::autograd::set_history(
        loss, autograd::make_node("LinearCrossEntropyBackward",
                                  torch::autograd::collect_next_edges(hidden, weight, bias),
                                  giving_away({to_hidden, to_weight, to_bias})));
  }
  return loss;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(shardwise, library) {
  // Fewer logits at a time make the products slower, as each of them reads the whole weight.
  define_composite(
      library,
      "linear_cross_entropy(Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, "
      "float scale, int chunk_logits=16777216) -> Tensor",
      linear_cross_entropy);
  define(library,
         "linear_cross_entropy_with_gradients(Tensor hidden, Tensor weight, Tensor? bias, "
         "Tensor labels, float scale, int chunk_logits, bool[3] wanted) "
         "-> (Tensor, Tensor, Tensor, Tensor)",
         loss_shape, loss_kernel, torch::autograd::autogradNotImplementedFallback());
}

}  // namespace shardwise::ops
