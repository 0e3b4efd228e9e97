#include "shardwise/dtensor/foreach.h"

#include <algorithm>
#include <cstdint>
#include <optional>

namespace shardwise::dtensor {
namespace {

// How many items an argument has, if it has one for each index. Fused optimizers leave the lists of
// unused state empty, and addcmul and addcdiv may take their scalars as a vector.
std::optional<std::int64_t> count_items(const c10::Argument& declared, const c10::IValue& value) {
  if (value.isList() && !value.toListRef().empty()) return std::ssize(value.toListRef());
  if (value.isTensor() && declared.name() == "scalars") return value.toTensor().numel();
  return std::nullopt;
}

c10::IValue item_of(const c10::IValue& value, std::int64_t index) {
  if (value.isTensor()) return value.toTensor().narrow(0, index, 1);
  c10::impl::GenericList one(value.toList().elementType());
  one.push_back(value.toListRef()[index]);
  return one;
}

}  // namespace

void for_each_index(Call& call, const std::function<void(Call&)>& run) {
  const auto& declared = call.schema().arguments();
  const auto values = call.arguments();
  const std::int64_t count = std::ssize(values.front().toListRef());
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (count_items(declared[i], values[i]).value_or(count) == count) continue;
    run(call);
    return;
  }
  for (std::int64_t index = 0; index < count; ++index) {
    torch::jit::Stack stack;
    for (std::size_t i = 0; i < values.size(); ++i) {
      stack.push_back(count_items(declared[i], values[i]) ? item_of(values[i], index) : values[i]);
    }
    Call one(call.op(), stack);
    run(one);
  }
  call.finish({});
}

}  // namespace shardwise::dtensor
