#include "shardwise/dtensor/call.h"

#include <algorithm>
#include <utility>

#include <ATen/WrapDimUtils.h>

namespace shardwise::dtensor {

const Layout& Operand::layout() const {
  static const Layout& replicated = *new Layout;
  return contents != nullptr ? contents->layout : replicated;
}

Call::Call(const c10::OperatorHandle& op, torch::jit::Stack& stack)
    : op_(op), schema_(op.schema()), stack_(stack) {
  const auto values = arguments();
  for (int index = 0; index < std::ssize(values); ++index) {
    const auto add = [&](const c10::IValue& value, int item) {
      if (!value.isTensor() || !value.toTensor().defined()) return;
      const DTensorImpl* impl = impl_of(value.toTensor());
      operands_.push_back({.tensor = value.toTensor(),
                           .contents = impl != nullptr ? &impl->contents() : nullptr,
                           .argument = index,
                           .item = item,
                           .is_written = is_written(schema().arguments()[index])});
    };
    if (values[index].isList()) {
      int item = 0;
      for (const c10::IValue& value : values[index].toListRef()) add(value, item++);
    } else {
      add(values[index], Operand::kNotInList);
    }
  }
}

bool Call::has_splits() const {
  return std::ranges::any_of(operands_,
                             [](const Operand& one) { return !one.layout().splits().empty(); });
}

std::span<c10::IValue> Call::arguments() const {
  return std::span(stack_).last(schema().arguments().size());
}

const c10::IValue& Call::argument(std::string_view name) const {
  static const c10::IValue kNone;
  const auto index = schema().argumentIndexWithName(name);
  return index ? arguments()[*index] : kNone;
}

void Call::set_argument(std::string_view name, c10::IValue value) const {
  arguments()[schema().argumentIndexWithName(name).value()] = std::move(value);
}

std::int64_t Call::dim(std::string_view name) const {
  return at::maybe_wrap_dim(argument(name).toInt(), self().dim());
}

void Call::replace(const Operand& operand, at::Tensor tensor) {
  c10::IValue& value = arguments()[operand.argument];
  if (operand.item == Operand::kNotInList) {
    value = std::move(tensor);
    return;
  }
  if (std::exchange(last_copied_list_, operand.argument) != operand.argument) {
    value = value.toList().copy();
  }
  value.toList().set(operand.item, std::move(tensor));
}

void Call::finish(std::vector<c10::IValue> results) const {
  torch::jit::drop(stack_, schema().arguments().size());
  std::ranges::move(results, std::back_inserter(stack_));
}

std::span<c10::IValue> Call::results() const {
  return std::span(stack_).last(schema().returns().size());
}

std::string name_of(const c10::OperatorHandle& op) { return c10::toString(op.operator_name()); }

bool is_written(const c10::Argument& argument) {
  const c10::AliasInfo* alias = argument.alias_info();
  // Batch norms update these without their schemas saying so.
  const std::string_view name = argument.name();
  return alias != nullptr ? alias->isWrite() : name == "running_mean" || name == "running_var";
}

}  // namespace shardwise::dtensor
