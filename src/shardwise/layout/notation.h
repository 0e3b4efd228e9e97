#pragma once

// Rules as text, like an einsum: "mk,kn->mn". Each input and output has a term, made of:
//
//   a letter   A factor.
//   *          A dimension that must be whole.
//   ...        Any number of leading dimensions, which broadcast against each other.
//   _          Any number of trailing dimensions, all whole.
//   ~          At the start of an input: it broadcasts, so it may lack dimensions or have size 1.
//   =          As a whole output: the same on every rank, whatever is split.
//
// Any other output that lacks a split factor is a partial sum.

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardwise/layout/rule.h"

namespace shardwise {

class Notation {
 public:
  // Throws std::invalid_argument for anything else.
  explicit Notation(std::string_view text);

  std::size_t input_count() const { return inputs_.size(); }
  std::size_t output_count() const { return outputs_.size(); }

  struct Operand {
    std::size_t term;  // A term may serve no operand, or several.
    Shape shape;
  };

  // Returns nothing if an operand's number of dimensions does not fit its term.
  std::optional<Rule> rule_for(std::span<const Operand> operands) const;

 private:
  struct Term {
    Dims dims;
    bool broadcasts = false;
    bool has_batch = false;
    bool has_rest = false;
    bool is_constant = false;
  };

  static std::vector<Term> parse(std::string_view terms, std::string_view text);

  void add_outputs(Rule& rule, std::int64_t batch, std::size_t first_rank) const;

  std::vector<Term> inputs_;
  std::vector<Term> outputs_;
};

}  // namespace shardwise
