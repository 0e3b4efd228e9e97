#pragma once

// How values get from one layout to another. Data shrinks first and grows last, so on the way a
// tensor is never in fewer shards than at one of the ends.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "shardwise/layout/layout.h"

namespace shardwise::redistribution {

struct Step {
  enum class Kind : std::uint8_t {
    kKeep,           // Drop what `to` leaves to others. No communication.
    kReduceScatter,  // Combine the partial values along a mesh dimension, and split `dim` along it.
    kReduce,         // Combine them on every rank.
    kExchange,       // An all-to-all among the ranks that differ only in `mesh_dims`.
    kGather,         // Join the shards of `dim` along its last axis.
    kPad,            // The same with zeros for the others' shards: a partial sum. No communication.
    kUnreduce,       // Turn a replicated value into partial values of it. No communication.
  };

  Kind kind;
  Layout from;
  Layout to;
  std::vector<int> mesh_dims{};
  std::int64_t dim = 0;
};

// The steps are the same for every rank. Splits that differ only in their names need no step.
std::vector<Step> plan(const Layout& from, const Layout& to, const Shape& shape);

// "reduce_scatter(mesh 0, dim 1) exchange(mesh 1,2) gather(mesh 1, dim 0)"
std::string to_string(const std::vector<Step>& steps);

// The elements that the rank at `coordinate` gets from others in `step`.
std::int64_t elements_received(const Step& step, const Shape& shape, const Shape& mesh_shape,
                               const Shape& coordinate);

}  // namespace shardwise::redistribution
