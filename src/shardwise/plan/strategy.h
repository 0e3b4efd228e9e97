#pragma once

// A *strategy* is all that the planner decides. It changes speed and memory, and never results.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "shardwise/plan/cluster.h"
#include "shardwise/plan/schedules.h"
#include "shardwise/plan/workload.h"

namespace shardwise::planner {

struct Strategy {
  std::int64_t pipeline = 1;
  std::int64_t replicate = 1;
  std::int64_t shard = 1;
  std::int64_t context = 1;
  std::int64_t tensor = 1;
  std::int64_t expert = 1;
  pipeline::Family schedule = pipeline::Family::kOneFOneB;
  bool sequence = false;
  bool pooled = true;
  std::int64_t micro_batch = 1;
  std::int64_t recompute = 0;  // This many blocks are recomputed.
  std::optional<double> activation_budget{};

  // The order is that of `mesh_sizes`.
  Group tensor_group() const { return {tensor, 1}; }
  Group context_group() const { return {context, tensor}; }
  Group expert_group() const { return {expert, context * tensor}; }
  Group shard_group() const { return {shard, context * tensor}; }
  Group replica_group() const { return {replicate, shard * context * tensor}; }
  Group pipeline_group() const { return {pipeline, replicate * shard * context * tensor}; }

  std::int64_t batches() const { return replicate * shard; }
  // The most rows of a step that one rank gets, and how many microbatches they make.
  std::int64_t rows(const Data& data) const;
  std::int64_t microbatches(const Data& data) const;

  bool pools_weights(const Cluster& cluster) const;
  bool gathers_weights(const Cluster& cluster) const;
  // Among how many ranks the tokens of a tensor or an operator are divided.
  double divisor(Scaling scaling) const;
  // The share of a weight that a rank computes with, and the share that it stores.
  double computed_share(const Weight& weight) const;
  double stored_share(const Weight& weight) const;
};

// The `count` recomputed blocks are spread evenly, so that each stage of a pipeline gets its share.
// The last is the last to be taken, since its activations are needed again at once.
bool is_recomputed(std::size_t block, std::size_t blocks, std::int64_t count);

// The blocks from `first` to before `stop`, on the rank with this place in the pipeline.
struct Stage {
  std::size_t first = 0;
  std::size_t stop = 0;
  int rank = 0;
};

// Without a pipeline there is one. There are none if the model has too few blocks.
std::vector<Stage> stages_of(const Workload& workload, const Strategy& strategy);

// The weights that the rank with this place in the pipeline has, each as often as it occurs there.
struct HeldWeight {
  const Weight* weight = nullptr;
  double count = 0;
};
std::vector<HeldWeight> weights_on(int rank, const Workload& workload,
                                   const std::vector<Stage>& stages);

// Backward ends at this block, since nothing before it is trained.
std::size_t first_block_in_backward(const Workload& workload);

}  // namespace shardwise::planner
