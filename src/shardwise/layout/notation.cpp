#include "shardwise/layout/notation.h"

#include <algorithm>
#include <map>
#include <stdexcept>

namespace shardwise {
namespace {

constexpr int kLetters = 26;

[[noreturn]] void refuse(std::string_view text, const std::string& reason) {
  throw std::invalid_argument("a rule reads like 'mk,kn->mn' or '...*,*->...*', but '" +
                              std::string(text) + "' " + reason);
}

bool consume(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

// The factors of the "..." dimensions come after the letters', and are counted from the right.
Dims batch_dims(std::int64_t count) {
  Dims dims;
  while (count-- > 0) dims.push_back({.factor = kLetters + static_cast<int>(count)});
  return dims;
}

}  // namespace

std::vector<Notation::Term> Notation::parse(std::string_view terms, std::string_view text) {
  std::vector<Term> parsed;
  do {
    Term& term = parsed.emplace_back();
    term.is_constant = consume(terms, "=");
    term.broadcasts = consume(terms, "~");
    term.has_batch = consume(terms, "...");
    for (; !terms.empty() && (terms[0] == '*' || (terms[0] >= 'a' && terms[0] <= 'z'));
         terms.remove_prefix(1)) {
      const int factor = terms[0] == '*' ? Dim::kWhole : terms[0] - 'a';
      if (factor != Dim::kWhole && has_factor(term.dims, factor))
        refuse(text, "repeats a letter in one term");
      term.dims.push_back({.factor = factor});
    }
    term.has_rest = !term.has_batch && consume(terms, "_");
  } while (consume(terms, ","));
  if (!terms.empty()) refuse(text, "has an unexpected '" + std::string(terms.substr(0, 1)) + "'");
  return parsed;
}

Notation::Notation(std::string_view text) {
  std::string plain(text);
  std::erase(plain, ' ');
  const std::size_t arrow = plain.find("->");
  if (arrow == std::string::npos) refuse(text, "has no '->'");
  inputs_ = parse(std::string_view(plain).substr(0, arrow), text);
  outputs_ = parse(std::string_view(plain).substr(arrow + 2), text);
}

std::optional<Rule> Notation::rule_for(std::span<const Operand> operands) const {
  Rule rule;
  std::int64_t batch = 0;
  std::map<int, std::int64_t> sizes;
  for (const auto& [index, shape] : operands) {
    const Term& term = inputs_.at(index);
    const std::int64_t spare = std::ssize(shape) - std::ssize(term.dims);
    if (spare < 0 ? !term.broadcasts : spare > 0 && !term.has_batch && !term.has_rest) {
      return std::nullopt;
    }
    Dims& dims = rule.inputs.emplace_back(batch_dims(term.has_batch ? spare : 0));
    batch = std::max<std::int64_t>(batch, std::ssize(dims));
    dims.insert(dims.end(), term.dims.begin() + std::max<std::int64_t>(-spare, 0), term.dims.end());
    dims.resize(shape.size());
    for (std::size_t dim = 0; dim < dims.size(); ++dim) {
      if (shape[dim] != 1) sizes[dims[dim].factor] = shape[dim];
    }
  }

  for (std::size_t i = 0; i < operands.size(); ++i) {
    for (std::size_t dim = 0; dim < rule.inputs[i].size(); ++dim) {
      Dim& one = rule.inputs[i][dim];
      const bool may_broadcast = inputs_[operands[i].term].broadcasts || one.factor >= kLetters;
      if (may_broadcast && operands[i].shape[dim] == 1 && sizes.contains(one.factor)) one = {};
    }
  }
  add_outputs(rule, batch, operands.empty() ? 0 : operands[0].shape.size());
  return rule;
}

void Notation::add_outputs(Rule& rule, std::int64_t batch, std::size_t first_rank) const {
  for (const Term& term : outputs_) {
    if (term.is_constant) rule.constants.push_back(static_cast<int>(rule.outputs.size()));
    Dims& dims = rule.outputs.emplace_back(batch_dims(term.has_batch ? batch : 0));
    dims.insert(dims.end(), term.dims.begin(), term.dims.end());
    if (term.has_rest) dims.resize(std::max(dims.size(), first_rank));
  }
}

}  // namespace shardwise
