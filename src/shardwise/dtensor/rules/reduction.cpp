#include <cmath>

#include <ATen/OpMathType.h>
#include <ATen/WrapDimUtilsMulti.h>

#include "shardwise/dtensor/rules/rules.h"

namespace shardwise::dtensor::rules {
namespace {

// Empty for all of them, as ATen has it.
Shape reduced_dims(const Call& call) {
  const c10::IValue& dims = call.argument("dim");
  if (dims.isNone()) return {};
  return dims.isInt() ? Shape{dims.toInt()} : dims.toIntVector();
}

bool keeps_dims(const Call& call) {
  return call.argument("keepdim").toOptional<bool>().value_or(false);
}

std::optional<at::ScalarType> dtype_argument(const Call& call) {
  return call.argument("dtype").toOptional<at::ScalarType>();
}

RuleFunction reduction(Reduction how) {
  return [how](const Call& call) {
    const Shape named = reduced_dims(call);
    const auto is_named = at::dim_list_to_bitset(named, call.self().dim());
    Rule rule{.inputs = {distinct_dims(call.self().dim())}, .outputs = {{}}, .reduction = how};
    for (const Dim& dim : rule.inputs[0]) {
      if (!named.empty() && !is_named[dim.factor]) {
        rule.outputs[0].push_back(dim);
      } else if (keeps_dims(call)) {
        rule.outputs[0].emplace_back();
      }
    }
    if (how == Reduction::kSum && !dtype_argument(call) && call.self().is_floating_point()) {
      rule.linear = {{0}};
    }
    return rule;
  };
}

// A mean of the shards' means would weigh short shards too much, and be NaN for empty ones.
bool mean(Call& call) {
  const at::Tensor& self = call.self();
  const at::ScalarType dtype = dtype_argument(call).value_or(self.scalar_type());
  TORCH_CHECK(at::isFloatingType(dtype) || at::isComplexType(dtype),
              "mean() needs a floating-point or complex dtype, got ", dtype);
  const at::Tensor sum = self.sum(reduced_dims(call), keeps_dims(call), at::toOpMathType(dtype));
  const std::int64_t count = self.numel() / std::max<std::int64_t>(sum.numel(), 1);
  // Adding zero reduces the sum first, so that it is divided, and rounded, only once.
  call.finish({sum.add(0).div(count).to(dtype)});
  return true;
}

at::Tensor vector_norm(const at::Tensor& self, double order, at::IntArrayRef dims, bool keep,
                       std::optional<at::ScalarType> dtype) {
  const at::ScalarType input = dtype.value_or(self.scalar_type());
  TORCH_CHECK(at::isFloatingType(input) || at::isComplexType(input),
              "a norm needs a floating-point or complex dtype, got ", input);
  const at::ScalarType result = c10::toRealValueType(input);
  const at::Tensor size = self.to(at::toOpMathType(input)).abs();
  if (std::isinf(order))
    return (order > 0 ? size.amax(dims, keep) : size.amin(dims, keep)).to(result);
  if (order == 0) return size.ne(0).sum(dims, keep).to(result);
  return size.pow_(order).sum(dims, keep).pow(1 / order).to(result);
}

bool norm(Call& call) {
  if (call.operands().front().layout().is_replicated()) return false;
  const c10::IValue& order = call.argument(call.schema().name() == "aten::norm" ? "p" : "ord");
  call.finish({vector_norm(call.self(), order.isNone() ? 2 : order.toScalar().toDouble(),
                           reduced_dims(call), keeps_dims(call), dtype_argument(call))});
  return true;
}

Decomposition for_each(const std::function<at::Tensor(const Call&, const at::Tensor&)>& reduce) {
  return [reduce](Call& call) {
    std::vector<at::Tensor> results;
    for (const Operand& operand : call.operands()) results.push_back(reduce(call, operand.tensor));
    call.finish({results});
    return true;
  };
}

bool equal(Call& call) {
  const at::Tensor& other = call.operands()[1].tensor;
  call.finish({call.self().sizes() == other.sizes() && call.self().eq(other).all().item<bool>()});
  return true;
}

}  // namespace

void add_reduction_rules(Table& table) {
  table.add({"sum"}, reduction(Reduction::kSum));
  table.add({"max.", "amax", "any.", "any.dim"}, reduction(Reduction::kMax));
  table.add({"min.", "amin", "all.", "all.dim"}, reduction(Reduction::kMin));
  table.decompose({"mean"}, mean);
  table.decompose({"norm", "linalg_vector_norm"}, norm);
  table.decompose({"equal"}, equal);
  table.decompose({"_foreach_max"},
                  for_each([](const Call&, const at::Tensor& tensor) { return tensor.max(); }));
  table.decompose({"_foreach_norm"}, for_each([](const Call& call, const at::Tensor& tensor) {
                    return at::linalg_vector_norm(tensor, call.argument("ord").toScalar(), {},
                                                  false, dtype_argument(call));
                  }));
}

}  // namespace shardwise::dtensor::rules
