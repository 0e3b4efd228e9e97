#include <algorithm>
#include <string_view>
#include <utility>

#include <ATen/ExpandUtils.h>

#include "shardwise/dtensor/rules/rules.h"
#include "shardwise/dtensor/views.h"

namespace shardwise::dtensor {

Rule pointwise_rule(std::span<const Operand> operands, std::size_t outputs) {
  Shape shape;
  for (const Operand& operand : operands) shape = at::infer_size(shape, operand.tensor.sizes());
  const Dims dims = distinct_dims(std::ssize(shape));

  Rule rule{.outputs = std::vector(std::max<std::size_t>(outputs, 1), dims)};
  for (const Operand& operand : operands) {
    const at::IntArrayRef sizes = operand.tensor.sizes();
    // Scalars are excused: fused optimizers count their steps beside tensors of any shape.
    TORCH_CHECK(!operand.is_written || sizes.equals(shape) || (sizes.empty() && outputs == 0),
                "output with shape ", sizes, " doesn't match the broadcast shape ",
                at::IntArrayRef(shape));
    Dims& input = rule.inputs.emplace_back(dims.end() - std::ssize(sizes), dims.end());
    for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
      if (sizes[dim] != shape[input[dim].factor]) input[dim] = Dim{};
    }
  }
  return rule;
}

namespace rules {
namespace {

RuleFunction pointwise(const std::vector<std::vector<int>>& linear = {}) {
  return [linear](const Call& call) {
    Rule rule = pointwise_rule(call.operands(), call.schema().returns().size());
    // A sum of bools is an "or", and a change of dtype rounds: neither is linear.
    const at::ScalarType dtype = call.self().scalar_type();
    const bool is_exact = std::ranges::all_of(call.operands(), [&](const Operand& operand) {
      return operand.contents == nullptr || operand.tensor.scalar_type() == dtype;
    });
    if (is_exact && dtype != at::kBool) rule.linear = linear;
    return rule;
  };
}

Rule identity(const Call& call) {
  Rule rule = pointwise_rule(call.operands(), 1);
  rule.rearranges = true;
  return rule;
}

bool is_tagged_pointwise(const c10::OperatorHandle& op) {
  const auto is_tensor = [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType;
  };
  return op.hasTag(at::Tag::pointwise) && !op.hasTag(at::Tag::nondeterministic_seeded) &&
         !is_view(op.schema()) && std::ranges::all_of(op.schema().returns(), is_tensor);
}

// ATen does not tag all in-place variants, nor any foreach op, so they go by the plain op's tag.
bool has_pointwise_overload(const std::string& name, std::initializer_list<std::string> overloads) {
  return std::ranges::any_of(overloads, [&](const std::string& overload) {
    const auto op = c10::Dispatcher::singleton().findSchema({name, overload});
    return op && is_tagged_pointwise(*op);
  });
}

bool is_foreach(std::string_view name) {
  if (name == "aten::_fused_adam" || name == "aten::_fused_adamw" || name == "aten::_fused_sgd" ||
      name == "aten::_fused_adagrad") {
    return true;
  }
  constexpr std::string_view kForeach = "aten::_foreach_";
  if (!name.starts_with(kForeach)) return false;
  const std::string plain(name.substr(kForeach.size()));
  return plain == "zero" || plain == "copy" ||
         has_pointwise_overload("aten::" + plain, {"", "Tensor", "Scalar", "Tensor_Tensor"});
}

}  // namespace

void add_pointwise_rules(Table& table) {
  table.add({"add.Tensor", "add_.Tensor", "sub.Tensor", "sub_.Tensor", "copy_"},
            pointwise({{0, 1}}));
  table.add({"mul.Tensor", "mul_.Tensor"}, pointwise({{0}, {1}}));
  table.add({"mul.Scalar", "mul_.Scalar", "div.Tensor", "div_.Tensor", "div.Scalar", "div_.Scalar",
             "neg", "neg_", "zero_"},
            pointwise({{0}}));
  table.add({"_to_copy", "fill_", "fill", "floor_divide", "floor_divide_"}, pointwise());
  // These are pointwise, though ATen does not tag them all so.
  table.add(
      {"masked_fill", "masked_fill_", "elu_backward", "leaky_relu_backward", "hardtanh_backward",
       "softplus_backward", "hardswish", "hardswish_", "hardswish_backward", "hardsigmoid_backward",
       "hardshrink_backward", "softshrink_backward", "_prelu_kernel", "complex", "polar", "rsub"},
      pointwise());
  table.add({"clone"}, identity);
}

std::optional<OpStrategy> treat_as_pointwise(const c10::OperatorHandle& op) {
  std::string name = op.operator_name().name;
  if (name.ends_with('_') && !name.ends_with("__")) name.pop_back();
  if (is_foreach(name)) return OpStrategy{.is_foreach = true};
  if (is_tagged_pointwise(op) || has_pointwise_overload(name, {op.operator_name().overload_name})) {
    return OpStrategy{.rule = pointwise()};
  }
  return std::nullopt;
}

}  // namespace rules
}  // namespace shardwise::dtensor
