#pragma once

// The memory that one part of a model takes for one microbatch, on one rank.

#include "shardwise/plan/strategy.h"

namespace shardwise::planner {

struct Microbatch {
  double rows = 1;
  double length = 1;

  double tokens() const { return rows * length; }
};

// The peaks include what is saved.
struct Activations {
  double saved = 0;
  double forward_peak = 0;
  double backward_peak = 0;
};

struct Footprint {
  Activations kept{};         // This holds if the part keeps its activations,
  Activations recomputed{};   // and this if it keeps only its input.
  double unsharded = 0;       // The copies of its weights that it computes with.
  double whole_gradient = 0;  // Its weights' gradients before they are reduced,
  double gradient = 0;        // and after.
};

Footprint footprint_of(const Part& part, Microbatch microbatch, const Workload& workload,
                       const Cluster& cluster, const Strategy& strategy);

// The bytes that go from one block to the next.
double hidden_bytes(double tokens, const Workload& workload, const Strategy& strategy);

// The bytes of the queries, keys, values and outputs of a part's attention.
double attention_bytes(const Trace& trace, double tokens, const Strategy& strategy);

}  // namespace shardwise::planner
