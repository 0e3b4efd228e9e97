// A mean of the shards' means is not the mean, so a loss is summed on the shards and divided after.
// Cross-entropy leaves split classes where they are, and exchanges only a number for each sample.

#include <algorithm>

#include <ATen/core/Reduction.h>

#include "shardwise/device/precision.h"
#include "shardwise/dtensor/redistribute.h"
#include "shardwise/dtensor/rules/rules.h"

namespace shardwise::dtensor::rules {
namespace {

bool reduces_by(const Call& call, at::Reduction::Reduction reduction) {
  return call.argument("reduction").toInt() == reduction;
}

// Leaves on the stack the results of the call with another reduction, unless it is all replicated.
bool rerun(Call& call, at::Reduction::Reduction reduction) {
  if (!call.has_splits()) return false;
  call.set_argument("reduction", std::int64_t{reduction});
  call.op().callBoxed(call.stack());
  return true;
}

bool elementwise(Call& call) {
  const bool is_mean = reduces_by(call, at::Reduction::Mean);
  if (reduces_by(call, at::Reduction::None) || !rerun(call, at::Reduction::None)) return false;
  const at::Tensor losses = call.stack().back().toTensor();
  call.stack().back() = is_mean ? losses.mean() : losses.sum();
  return true;
}

bool elementwise_backward(Call& call) {
  const std::int64_t count = call.argument("self").toTensor().numel();
  if (!reduces_by(call, at::Reduction::Mean) || !rerun(call, at::Reduction::Sum)) return false;
  call.stack().back() = call.stack().back().toTensor().div(count);
  return true;
}

std::optional<Rule> each_element(const Call& call) {
  const bool is_backward = call.schema().name().ends_with("_backward");
  if (reduces_by(call, at::Reduction::Mean) ||
      (!is_backward && reduces_by(call, at::Reduction::Sum))) {
    return std::nullopt;
  }
  Rule rule = pointwise_rule(call.operands(), 1);
  rule.needs_elements = true;
  return rule;
}

bool nll_mean(Call& call) {
  if (!reduces_by(call, at::Reduction::Mean) || !rerun(call, at::Reduction::Sum)) return false;
  const auto results = std::span(call.stack()).last(2);
  // Adding zero turns the partial sums into whole ones, which the division needs.
  const at::Tensor weight = results[1].toTensor().add(0);
  results[0] = results[0].toTensor().add(0).div(weight);
  results[1] = weight;
  return true;
}

const Split* classes_of(const at::Tensor& scores, std::int64_t dim) {
  if (impl_of(scores) == nullptr || scores.numel() == 0 || scores.dim() == 0) return nullptr;
  const Split* split = contents_of(scores).layout.split_of(at::maybe_wrap_dim(dim, scores.dim()));
  return split == nullptr || split->leaves_an_owner_empty() ? nullptr : split;
}

bool log_softmax(Call& call) {
  const at::Tensor& self = call.self();
  const std::int64_t dim = call.argument("dim").toInt();
  if (classes_of(self, dim) == nullptr || !self.is_floating_point()) return false;
  const at::Tensor result = widened(self) - self.amax(dim, /*keepdim=*/true);
  result.sub_(result.exp().sum(dim, /*keepdim=*/true).log());
  const bool stays_wide = call.argument("half_to_float").toBool();
  call.finish({(stays_wide ? result : result.to(self.scalar_type())).contiguous()});
  return true;
}

bool log_softmax_backward(Call& call) {
  const at::Tensor output = call.argument("output").toTensor();
  const std::int64_t dim = call.argument("dim").toInt();
  if (classes_of(output, dim) == nullptr) return false;
  const at::Tensor gradient = widened(call.self());
  const at::Tensor result = widened(output).exp();
  result.mul_(gradient.sum(dim, /*keepdim=*/true).neg()).add_(gradient);
  call.finish({result.to(call.argument("input_dtype").toScalarType()).contiguous()});
  return true;
}

// Each rank runs the plain op on its own classes, and ignores the samples of all others.
bool nll_over_classes(Call& call) {
  const at::Tensor scores = call.argument("self").toTensor();
  const at::Tensor target = call.argument("target").toTensor();
  const Split* classes = scores.dim() > 1 ? classes_of(scores, 1) : nullptr;
  if (classes == nullptr || target.scalar_type() != at::kLong) return false;
  Shape sample_shape = scores.sizes().vec();
  sample_shape.erase(sample_shape.begin() + 1);
  const auto weight = call.argument("weight").toOptional<at::Tensor>();
  const bool is_weighted = weight && weight->defined();
  if (target.sizes() != sample_shape || (is_weighted && !weight->sizes().equals(scores.size(1)))) {
    return false;  // The op itself will refuse this, in its own words.
  }

  const DeviceMesh& mesh = contents_of(scores).mesh;
  const Layout layout = contents_of(scores).layout.without_partials();
  if (std::ranges::any_of(layout.splits(),
                          [](auto& one) { return one.second.leaves_an_owner_empty(); }))
    return false;
  const Layout each = layout.summed_over(1);
  const Layout samples = each.without_partials();
  const bool is_reduced = !reduces_by(call, at::Reduction::None);
  const at::Tensor labels = piece_of(target, mesh, samples);
  const at::Tensor is_ignored = labels.eq(call.argument("ignore_index").toInt());
  call.set_argument("target", local_positions(labels.masked_fill(is_ignored, 0), *classes, mesh)
                                  .masked_fill_(is_ignored, -1));
  call.set_argument("ignore_index", -1);
  call.set_argument("self", piece_of(scores, mesh, layout));
  if (is_weighted)
    call.set_argument("weight", piece_of(*weight, mesh, Layout({{0, *classes}}, {})));
  const bool is_backward = call.schema().name().ends_with("_backward");
  if (is_backward) {
    call.set_argument("grad_output", piece_of(call.self(), mesh, is_reduced ? Layout() : samples));
    call.set_argument("total_weight",
                      piece_of(call.argument("total_weight").toTensor(), mesh, Layout()));
  }
  call.op().callBoxed(call.stack());

  const auto results = call.results();
  const auto spread = [&](c10::IValue& result, const Layout& as, at::IntArrayRef shape) {
    result = wrap({result.toTensor().contiguous(), mesh, as}, Geometry::dense(shape));
  };
  if (is_backward) {
    spread(results[0], layout, scores.sizes());
    return true;
  }
  Layout total = each;
  while (!total.splits().empty()) total = total.summed_over(total.splits().begin()->first);
  is_reduced ? spread(results[0], total, {}) : spread(results[0], each, sample_shape);
  spread(results[1], is_reduced ? total : Layout(), {});
  return true;
}

RuleFunction nll(std::string_view each, std::string_view reduced) {
  const Rule picky{.needs_elements = true};
  return [each = notated(each, picky), reduced = notated(reduced, picky)](const Call& call) {
    return reduces_by(call, at::Reduction::None) ? each(call) : reduced(call);
  };
}

}  // namespace

void add_loss_rules(Table& table) {
  const auto forward = {"mse_loss", "smooth_l1_loss", "huber_loss",
                        "binary_cross_entropy_with_logits"};
  const auto backward = {"mse_loss_backward", "smooth_l1_loss_backward", "huber_loss_backward"};
  table.decompose(forward, elementwise);
  table.decompose(backward, elementwise_backward);
  table.add(forward, each_element);
  table.add(backward, each_element);

  table.decompose({"_log_softmax"}, log_softmax);
  table.decompose({"_log_softmax_backward_data"}, log_softmax_backward);
  table.decompose({"nll_loss_forward", "nll_loss2d_forward"},
                  [](Call& call) { return nll_mean(call) || nll_over_classes(call); });
  table.decompose({"nll_loss_backward", "nll_loss2d_backward"}, nll_over_classes);
  table.add({"nll_loss_forward"}, nll("n*,n,*->n,=", "n*,n,*->,"));
  table.add({"nll_loss2d_forward"}, nll("n*hw,nhw,*->nhw,=", "n*hw,nhw,*->,"));
  // Backward divides by the total weight that forward gave, which is the global one.
  table.add({"nll_loss_backward"}, nll("n,n*,n,*,->n*", ",n*,n,*,->n*"));
  table.add({"nll_loss2d_backward"}, nll("nhw,n*hw,nhw,*,->n*hw", ",n*hw,nhw,*,->n*hw"));
}

}  // namespace shardwise::dtensor::rules
