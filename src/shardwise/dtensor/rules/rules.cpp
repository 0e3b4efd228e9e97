#include "shardwise/dtensor/rules/rules.h"

namespace shardwise::dtensor {
namespace rules {

void Table::add(std::initializer_list<const char*> names, const RuleFunction& rule) {
  for (const char* name : names) entries_[std::string("aten::") + name].rule = rule;
}

void Table::decompose(std::initializer_list<const char*> names,
                      const Decomposition& decomposition) {
  for (const char* name : names) {
    entries_[std::string("aten::") + name].decomposition = decomposition;
  }
}

const Treatment* Table::find(const c10::OperatorName& op) const {
  auto found = entries_.find(op.name + "." + op.overload_name);
  if (found == entries_.end()) found = entries_.find(op.name);
  return found == entries_.end() ? nullptr : &found->second;
}

}  // namespace rules

Treatment treatment_of(const c10::OperatorHandle& op) {
  static const rules::Table kTable = [] {
    rules::Table table;
    rules::add_factory_rules(table);
    rules::add_matrix_rules(table);
    rules::add_mutation_rules(table);
    rules::add_pointwise_rules(table);
    rules::add_reduction_rules(table);
    rules::add_view_rules(table);
    return table;
  }();

  if (std::ranges::any_of(op.schema().arguments(), &c10::Argument::is_out)) {
    return rules::treat_as_out_variant(op).value_or(Treatment{});
  }
  if (const Treatment* named = kTable.find(op.operator_name())) return *named;
  return rules::treat_as_pointwise(op).value_or(Treatment{});
}

}  // namespace shardwise::dtensor
