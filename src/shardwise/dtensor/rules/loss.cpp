// A mean of the shards' means is not the mean, so a loss is summed on the shards and divided after.

#include <ATen/core/Reduction.h>

#include "shardwise/dtensor/rules/rules.h"

namespace shardwise::dtensor::rules {
namespace {

bool reduces_by(const Call& call, at::Reduction::Reduction reduction) {
  return call.argument("reduction").toInt() == reduction;
}

// Leaves on the stack the results of the call with another reduction, unless it is all replicated.
bool rerun(Call& call, at::Reduction::Reduction reduction) {
  if (!call.has_splits()) return false;
  call.arguments()[call.schema().argumentIndexWithName("reduction").value()] =
      std::int64_t{reduction};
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
  // Adding zero reduces them.
  const at::Tensor weight = results[1].toTensor().add(0);
  results[0] = results[0].toTensor().add(0).div(weight);
  results[1] = weight;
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

  table.decompose({"nll_loss_forward", "nll_loss2d_forward"}, nll_mean);
  table.add({"nll_loss_forward"}, nll("n*,n,*->n,=", "n*,n,*->,"));
  table.add({"nll_loss2d_forward"}, nll("n*hw,nhw,*->nhw,=", "n*hw,nhw,*->,"));
  // Backward divides by the total weight that forward gave, which is the global one.
  table.add({"nll_loss_backward"}, nll("n,n*,n,*,->n*", ",n*,n,*,->n*"));
  table.add({"nll_loss2d_backward"}, nll("nhw,n*hw,nhw,*,->n*hw", ",n*hw,nhw,*,->n*hw"));
}

}  // namespace shardwise::dtensor::rules
