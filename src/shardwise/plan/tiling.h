#pragma once

// Which rank computes which part of a mixture-of-experts layer.
//
// Each choice of an expert by a token is a *row*, and the token's rank is the row's *source*. Rows
// are numbered over all ranks: by expert, then by source. An expert's *owner* has its weights.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardwise/layout/split.h"

namespace shardwise::tiling {

// What all ranks ask of the experts in one call.
class Demand {
 public:
  // `counts[source][expert]` rows come from `tokens[source]` tokens.
  Demand(const std::vector<std::int64_t>& tokens,
         const std::vector<std::vector<std::int64_t>>& counts);

  int ranks() const { return static_cast<int>(token_starts_.size()) - 1; }
  std::int64_t experts() const { return (std::ssize(row_starts_) - 1) / ranks(); }
  std::int64_t tokens() const { return token_starts_.back(); }
  std::int64_t rows() const { return row_starts_.back(); }

  Interval experts_of(int owner) const { return chunk(experts(), ranks(), owner); }
  int owner_of(std::int64_t expert) const {
    return static_cast<int>(expert / experts_of(0).size());
  }
  Interval tokens_of(int source) const;
  Interval rows_of(std::int64_t expert) const;
  Interval rows_of(std::int64_t expert, int source) const;

 private:
  std::vector<std::int64_t> token_starts_{0};
  std::vector<std::int64_t> row_starts_{0};
};

// Rows of one expert that one worker multiplies at a time. The tiles that a rank has of an expert
// are its *share*, and follow each other. A share of another rank's expert is a *loan*.
struct Tile {
  int rank = 0;
  std::int64_t expert = 0;
  Interval rows{};
  std::int64_t offset = 0;  // How many rows the rank has in earlier tiles.
  bool opens_share = true;
  std::optional<std::int64_t> loan{};  // Its index among the loans.
};

struct Tiling {
  std::vector<Tile> tiles;
  std::vector<std::int64_t> loads;  // The rows of each rank.
  std::vector<std::int64_t> loans;  // This has the expert of each loan.
};

// Products of more rows are no faster, and their operands leave the cache between tasks.
inline constexpr std::int64_t kLargestTile = 768;
// Fewer rows take less time than it does to send their weight gradients to the owner.
inline constexpr std::int64_t kSmallestLoan = 32;

// With `may_lend`, busy ranks lend rows to idle ones until the loads are even, in few loans.
Tiling plan(const Demand& demand, bool may_lend);

// "rank 0: e0[0:40] | rank 1: e0[40:72] e1[72:80]"
std::string to_string(const Tiling& tiling);

}  // namespace shardwise::tiling
