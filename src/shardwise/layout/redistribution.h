#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "shardwise/layout/layout.h"

namespace shardwise::redistribution {

// Combine the partial values along a mesh dimension.
struct Reduce {
  int mesh_dim;
  Reduction reduction;
};

// Join the shards of `dim` along the last axis of `split`.
struct Gather {
  std::int64_t dim;
  Split split;
};

// Keep this rank's blocks of `dim`, which is whole. No communication.
struct Keep {
  std::int64_t dim;
  Split split;
};

// Turn a replicated value into partial values that reduce to it. No communication.
struct Unreduce {
  int mesh_dim;
  Reduction reduction;
};

using Step = std::variant<Reduce, Gather, Keep, Unreduce>;

// The steps that lead from one layout to another, the same for every rank.
std::vector<Step> plan(const Layout& from, const Layout& to);

// "reduce(sum, mesh 0) gather(dim 1, mesh 1) keep(dim 0)"
std::string to_string(const std::vector<Step>& steps);

}  // namespace shardwise::redistribution
