#include "shardwise/dtensor/rules/rules.h"

namespace shardwise::dtensor::rules {
namespace {

RuleFunction product(std::string_view notation) {
  Rule rule = Rule::parse(notation);
  rule.linear = {{0}, {1}};
  return [rule](const Call& call) {
    const auto has_rank = [](const Dims& dims, const Operand& operand) {
      return std::ssize(dims) == operand.tensor.dim();
    };
    const bool fits = std::ranges::equal(rule.inputs, call.operands(), has_rank);
    return fits ? std::optional(rule) : std::nullopt;
  };
}

}  // namespace

void add_matrix_rules(Table& table) {
  table.add({"dot"}, product("k,k->"));
  table.add({"mv"}, product("mk,k->m"));
  table.add({"mm"}, product("mk,kn->mn"));
  table.add({"bmm"}, product("bmk,bkn->bmn"));
}

}  // namespace shardwise::dtensor::rules
