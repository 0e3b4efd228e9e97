#pragma once

// What the planner knows of a run before it starts: the model's weights, a trace of its step, and
// the sizes of its data. Counts are doubles, since they are only ever scaled and summed.

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

namespace shardwise::planner {

// How a tensor or an operator grows with a microbatch.
enum class Scaling : std::uint8_t {
  kFixed,  // It has the shape of a weight.
  kWhole,  // It grows with the tokens, and each rank of a tensor-parallel group has all of it.
  kSplit,  // It grows with the tokens, and such a group divides it.
};

// One storage. Its times count the allocations of its own trace.
struct Allocation {
  double bytes = 0;
  int born = 0;
  int freed = 0;  // It is gone when the allocation of this number is made.
  Scaling scaling = Scaling::kWhole;
  // A CPU does not keep the output of a norm or an activation that only linear layers read.
  bool is_cheap = false;
};

struct Operation {
  enum class Kind : std::uint8_t { kProduct, kFrozenProduct, kAttention, kRandom, kOther };
  enum class Pass : std::uint8_t { kForward, kInput, kWeight };  // As in a pipeline's actions.

  Kind kind = Kind::kOther;
  Pass pass = Pass::kForward;
  Scaling scaling = Scaling::kWhole;
  double flops = 0;
  double bytes = 0;         // The activations that it reads and writes.
  double weight_bytes = 0;  // The same for weights and their gradients.
  double keys = 0;          // How many a query of attention sees, on average.
};

// Forward and backward of one part of the model, on one row. Weights' gradients are left out.
struct Trace {
  double length = 1;
  std::vector<Allocation> allocations{};
  int backward = 0;  // This many allocations are forward's. Those that outlive it are saved.
  std::vector<Operation> operations{};
};

struct Weight {
  double elements = 0;
  double stored_bytes = 0;
  double compute_bytes = 0;  // This is its size in forward, for which it may have been cast.
  bool is_trained = false;
  bool is_split = false;   // Whether tensor parallelism divides it.
  bool is_expert = false;  // Whether expert parallelism does.
  bool is_tied = false;    // Whether it is the epilogue's name for a weight of the prologue.
  // If Muon updates it, the sides of its matrix, or of each matrix in its stack.
  double short_side = 0;
  double long_side = 0;
};

// A kind of block, or all that comes before the blocks, or all that comes after them.
struct Part {
  std::vector<Weight> weights{};
  Trace usual{};    // This is for a row of the usual length,
  Trace longest{};  // and this for the longest row.
  int sums = 0;     // How often tensor parallelism sums activations in its forward.
  double experts_per_token = 0;
};

// The head's product is not in the epilogue's trace if it is fused with the loss.
struct Head {
  double classes = 0;
  bool is_fused = false;
  bool is_trained = false;
  double probed_rows = 0;  // The probe asks for the logits of this many positions.
};

struct Data {
  std::int64_t global_batch = 1;
  double length = 1;
  double longest = 1;            // This is the longest row for training,
  double longest_evaluated = 0;  // and this for evaluation, if there is any.
  std::int64_t rows = 1;
  std::int64_t long_rows = 0;  // So many of them are over `length`, and run alone.
  double long_length = 0;      // This is the mean length of those.
  double labels = 1;           // The share of positions that have a label.
  double keys = 0;             // How many a query sees on average, within its own document.
};

// What the model allows.
struct Limits {
  std::int64_t heads = 1;  // Tensor parallelism is searched among the divisors of this.
  std::int64_t experts = 1;
  bool allows_ranks = true;
  bool allows_context = false;
  bool allows_recomputation = false;
  bool recomputes_by_block = false;   // Otherwise it is for all blocks or none.
  std::vector<double> stage_costs{};  // What `partition` goes by. Empty if it cannot be cut.
};

// The engine works on at most so many bytes at a time.
struct Buffers {
  double mapped = 0;  // Loading keeps this much of the model's files in memory.
  double muon_bucket = 0;
  double exported_file = std::numeric_limits<double>::max();
};

struct Workload {
  Part prologue{};
  std::vector<Part> kinds{};
  std::vector<std::size_t> blocks{};  // The kind of each.
  Part epilogue{};
  Head head{};
  double width = 0;
  double element_bytes = 4;  // This is of the dtype that the model computes in.
  Data data{};
  Limits limits{};
  Buffers buffers{};
  // The share of the prologue's activations that is left if a vision encoder is recomputed.
  double recomputed_prologue = 1;
};

}  // namespace shardwise::planner
