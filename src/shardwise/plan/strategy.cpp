#include "shardwise/plan/strategy.h"

#include <algorithm>
#include <utility>

#include "shardwise/plan/partition.h"

namespace shardwise::planner {
namespace {

std::int64_t divided_up(std::int64_t dividend, std::int64_t divisor) {
  return (dividend + divisor - 1) / divisor;
}

bool is_trained(const Part& part) { return std::ranges::any_of(part.weights, &Weight::is_trained); }

}  // namespace

std::int64_t Strategy::rows(const Data& data) const {
  return divided_up(data.global_batch, batches());
}

std::int64_t Strategy::microbatches(const Data& data) const {
  return divided_up(rows(data), micro_batch);
}

bool Strategy::pools_weights(const Cluster& cluster) const {
  return pooled && !cluster.is_accelerator && !shard_group().spans_hosts(cluster);
}

bool Strategy::gathers_weights(const Cluster& cluster) const {
  return shard > 1 && !pools_weights(cluster);
}

double Strategy::divisor(Scaling scaling) const {
  if (scaling == Scaling::kFixed) return 1;
  return static_cast<double>(context * (scaling == Scaling::kSplit || sequence ? tensor : 1));
}

double Strategy::computed_share(const Weight& weight) const {
  if (weight.is_expert && expert > 1) return 1 / static_cast<double>(expert);
  return weight.is_split ? 1 / static_cast<double>(tensor) : 1;
}

double Strategy::stored_share(const Weight& weight) const {
  const bool is_spread = weight.is_expert && expert > 1;
  return computed_share(weight) / static_cast<double>(is_spread ? 1 : shard);
}

bool is_recomputed(std::size_t block, std::size_t blocks, std::int64_t count) {
  const auto taken_before = [&](std::size_t index) {
    const auto all = static_cast<std::int64_t>(blocks);
    return divided_up(static_cast<std::int64_t>(index) * std::min(count, all), all);
  };
  return taken_before(block + 1) > taken_before(block);
}

std::vector<Stage> stages_of(const Workload& workload, const Strategy& strategy) {
  const std::size_t blocks = workload.blocks.size();
  if (strategy.pipeline == 1) return {{0, blocks, 0}};
  const std::vector<double>& costs = workload.limits.stage_costs;
  if (std::cmp_greater(strategy.pipeline, costs.size())) return {};
  const auto placement =
      pipeline::placement_of(strategy.schedule, static_cast<int>(strategy.pipeline));
  if (placement.size() > costs.size()) return {};
  const std::vector<int> firsts = pipeline::partition(costs, placement);
  std::vector<Stage> stages;
  for (std::size_t i = 0; i < firsts.size(); ++i) {
    const std::size_t stop = i + 1 < firsts.size() ? firsts[i + 1] : blocks;
    stages.push_back({static_cast<std::size_t>(firsts[i]), stop, placement[i]});
  }
  return stages;
}

std::vector<HeldWeight> weights_on(int rank, const Workload& workload,
                                   const std::vector<Stage>& stages) {
  std::vector<double> counts(workload.kinds.size());
  for (const Stage& stage : stages) {
    if (stage.rank != rank) continue;
    for (std::size_t block = stage.first; block < stage.stop; ++block) {
      ++counts[workload.blocks[block]];
    }
  }
  std::vector<HeldWeight> held;
  const bool has_prologue = stages.front().rank == rank;
  const auto add = [&](const Part& part, double count) {
    for (const Weight& weight : part.weights) {
      if (count > 0 && !(weight.is_tied && has_prologue)) held.push_back({&weight, count});
    }
  };
  add(workload.prologue, has_prologue ? 1 : 0);
  for (std::size_t kind = 0; kind < counts.size(); ++kind) add(workload.kinds[kind], counts[kind]);
  add(workload.epilogue, stages.back().rank == rank ? 1 : 0);
  return held;
}

std::size_t first_block_in_backward(const Workload& workload) {
  if (is_trained(workload.prologue)) return 0;
  const auto first = std::ranges::find_if(
      workload.blocks, [&](std::size_t kind) { return is_trained(workload.kinds[kind]); });
  return static_cast<std::size_t>(first - workload.blocks.begin());
}

}  // namespace shardwise::planner
