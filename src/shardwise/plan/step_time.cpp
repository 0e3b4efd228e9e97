#include "shardwise/plan/step_time.h"

#include <algorithm>

#include "shardwise/plan/footprint.h"

namespace shardwise::planner {
namespace {

using pipeline::StageCost;
using Kind = Operation::Kind;

// Clipping reads and scales a gradient. AdamW then reads four values for each weight, and writes
// three. Muon moves about as much.
constexpr double kUpdatePasses = 10;
constexpr double kNewtonSchulzSteps = 5;
constexpr double kSymmetricShare = 0.6;  // Only this much of a symmetric product is computed.
// Finding where the shards of an operator's results lie costs about as much as its call.
constexpr double kDTensorCalls = 2;

double total(const StageCost& cost) { return cost.forward + cost.input + cost.weight; }

void add(StageCost& sum, const StageCost& cost, double factor = 1) {
  sum.forward += factor * cost.forward;
  sum.input += factor * cost.input;
  sum.weight += factor * cost.weight;
}

constexpr StageCost kFree{0, 0, 0, 0};

// The costs of one microbatch on one rank.
class Costing {
 public:
  Costing(const Workload& workload, const Cluster& cluster, const Strategy& strategy)
      : workload_(workload), cluster_(cluster), rates_(cluster.speeds.rates), strategy_(strategy) {}

  StageCost of(const Part& part, Microbatch microbatch, bool is_recomputed) const {
    const Trace& trace = microbatch.length > workload_.data.length ? part.longest : part.usual;
    StageCost cost = computing(trace, microbatch, share_of_weights(part));
    const double exchange = exchanging_activations(part, trace, microbatch);
    cost.forward += exchange;
    cost.input += exchange;
    // Recomputation stops once it has the input of the last product.
    if (is_recomputed)
      cost.input += cost.forward - last_product(trace, microbatch, share_of_weights(part));
    add_traffic_of_weights(cost, part);
    return cost;
  }

  // The fused loss makes its gradients in forward, and only for positions with a label.
  StageCost of_head(Microbatch microbatch) const {
    const Head& head = workload_.head;
    if (!head.is_fused) return kFree;
    const double rows = microbatch.tokens() * workload_.data.labels;
    const double logits = rows * head.classes / strategy_.divisor(Scaling::kSplit);
    const double weight = head.classes * workload_.width / static_cast<double>(strategy_.tensor);
    const double product = (2 * logits * workload_.width / rates_.product) +
                           (weight * workload_.element_bytes / rates_.weight_bytes);
    const double softmax = 4 * logits * workload_.element_bytes / rates_.memory_bytes;
    return {((head.is_trained ? 3 : 2) * product) + softmax, 0, 0, 0};
  }

  // Activations over the budget leave and come back while the rank computes.
  double offloading(double saved, double computing) const {
    const double moved = 2 * std::max(saved - strategy_.activation_budget.value_or(saved), 0.0);
    const double checksums = cluster_.is_accelerator ? 0 : moved / rates_.memory_bytes;
    return checksums + std::max((moved / rates_.offload_bytes) - computing, 0.0);
  }

  double updating(const std::vector<HeldWeight>& held) const {
    double seconds = 0;
    for (const auto& [weight, count] : held) {
      if (!weight->is_trained) continue;
      const double share = count * strategy_.stored_share(*weight);
      seconds += kUpdatePasses * share * weight->stored_bytes / rates_.memory_bytes;
      // A step of the iteration makes a Gram matrix, squares it, and multiplies by the result.
      const double aspect = weight->short_side / std::max(weight->long_side, 1.0);
      const double flops =
          2 * weight->short_side * weight->elements * (1 + (kSymmetricShare * (1 + aspect)));
      seconds += kNewtonSchulzSteps * share * flops / rates_.product;
    }
    return seconds;
  }

  double sending(Group group, double bytes) const {
    const Speeds& speeds = cluster_.speeds;
    const Link link = group.spans_hosts(cluster_) ? speeds.between_hosts : speeds.within_host;
    return link.latency + (bytes / link.bandwidth);
  }

 private:
  // The share of a part's weights that a rank's products take in.
  double share_of_weights(const Part& part) const {
    double own = 0;
    double all = 0;
    for (const Weight& weight : part.weights) {
      own += weight.elements * strategy_.computed_share(weight);
      all += weight.elements;
    }
    return all > 0 ? own / all : 1;
  }

  double seconds_of(const Operation& operation, const Trace& trace, Microbatch microbatch,
                    double of_weights) const {
    const bool is_fixed = operation.scaling == Scaling::kFixed;
    const double growth = is_fixed ? 1 : microbatch.tokens() / trace.length;
    const double share = growth / strategy_.divisor(operation.scaling);
    const double weights = of_weights * operation.weight_bytes;
    const double calls = strategy_.tensor * strategy_.context > 1 ? kDTensorCalls : 1;
    const double flops = share * operation.flops;
    const double moving = share * operation.bytes / rates_.memory_bytes;
    double busy = moving + (weights / rates_.memory_bytes);
    if (operation.kind == Kind::kAttention) {
      const bool is_packed = microbatch.length <= workload_.data.length;
      const double keys = is_packed ? workload_.data.keys : microbatch.length / 2;
      busy = moving + (flops * std::min(keys / operation.keys, 1.0) / rates_.attention);
    } else if (operation.kind == Kind::kRandom) {
      busy = share * operation.bytes / rates_.random_bytes;
    } else if (operation.kind != Kind::kOther) {
      const double rate = operation.kind == Kind::kProduct ? rates_.product : rates_.frozen_product;
      busy = (flops / rate) + (weights / rates_.weight_bytes);
      // A thin product, such as an adapter's, is bound by its activations.
      busy = std::max(busy, moving);
    }
    // A host queues an accelerator's next operator while this one runs.
    const double calling = calls / rates_.operators;
    return cluster_.is_accelerator ? std::max(busy, calling) : busy + calling;
  }

  StageCost computing(const Trace& trace, Microbatch microbatch, double of_weights) const {
    StageCost cost = kFree;
    for (const Operation& operation : trace.operations) {
      const bool is_input = operation.pass == Operation::Pass::kInput;
      double& backward = is_input ? cost.input : cost.weight;
      (operation.pass == Operation::Pass::kForward ? cost.forward : backward) +=
          seconds_of(operation, trace, microbatch, of_weights);
    }
    return cost;
  }

  double last_product(const Trace& trace, Microbatch microbatch, double of_weights) const {
    double seconds = 0;
    for (const Operation& operation : trace.operations) {
      if (operation.pass != Operation::Pass::kForward) break;
      if (operation.kind == Kind::kProduct || operation.kind == Kind::kFrozenProduct)
        seconds = seconds_of(operation, trace, microbatch, of_weights);
    }
    return seconds;
  }

  // An all-gather, a reduce-scatter or an all-to-all. An all-reduce is two of them.
  double collective(Group group, double bytes) const {
    if (bytes == 0) return 0;
    const Link link = group.link(cluster_);
    const auto size = static_cast<double>(group.size);
    return (size - 1) * (link.latency + (bytes / size / link.bandwidth));
  }

  // Backward exchanges as much as this forward does.
  double exchanging_activations(const Part& part, const Trace& trace, Microbatch microbatch) const {
    const double hidden = microbatch.tokens() * workload_.width * workload_.element_bytes /
                          static_cast<double>(strategy_.context);
    double seconds = 2 * part.sums * collective(strategy_.tensor_group(), hidden);
    const double routed = part.experts_per_token * hidden / static_cast<double>(strategy_.tensor);
    if (routed > 0) seconds += 2 * all_to_all(strategy_.expert_group(), routed);
    const double heads = attention_bytes(trace, microbatch.tokens(), strategy_);
    return heads > 0 ? seconds + all_to_all(strategy_.context_group(), heads) : seconds;
  }

  // Unlike a ring, it cannot share the links that leave a host.
  double all_to_all(Group group, double bytes) const {
    const auto size = static_cast<double>(group.size);
    return (size - 1) * sending(group, bytes / size);
  }

  // The bytes of a part's weights that move in one pass.
  struct Traffic {
    double cast = 0;
    double gathered = 0;
    double gradients = 0;
    double spread_gradients = 0;  // Those of spread experts are summed only among their copies.
  };

  Traffic traffic_of(const Part& part) const {
    Traffic bytes;
    for (const Weight& weight : part.weights) {
      if (weight.is_tied && strategy_.pipeline == 1) continue;
      const double share = strategy_.computed_share(weight);
      const bool is_spread = weight.is_expert && strategy_.expert > 1;
      const bool is_gathered = strategy_.gathers_weights(cluster_) && !is_spread;
      if (weight.compute_bytes != weight.stored_bytes) {
        const double own = is_gathered ? strategy_.stored_share(weight) : share;
        bytes.cast += own * (weight.stored_bytes + weight.compute_bytes);
      }
      if (is_gathered) bytes.gathered += share * weight.compute_bytes;
      double& gradients = is_spread ? bytes.spread_gradients : bytes.gradients;
      if (weight.is_trained) gradients += share * weight.stored_bytes;
    }
    return bytes;
  }

  double reducing(const Traffic& bytes) const {
    const Group shards = strategy_.shard_group();
    const Group copies{strategy_.batches() / strategy_.expert, shards.stride * strategy_.expert};
    const double shard = bytes.gradients / static_cast<double>(shards.size);
    return collective(shards, bytes.gradients) +
           (2 * collective(strategy_.replica_group(), shard)) +
           (2 * collective(strategy_.context_group(), bytes.gradients)) +
           (2 * collective(copies, bytes.spread_gradients));
  }

  // Each microbatch unshards the weights twice, and reduces their gradients.
  void add_traffic_of_weights(StageCost& cost, const Part& part) const {
    const Traffic bytes = traffic_of(part);
    const double gathering = collective(strategy_.shard_group(), bytes.gathered);
    // Gathered weights are copied out of their buffer.
    const double unsharding = (bytes.cast + (2 * bytes.gathered)) / rates_.memory_bytes;
    // Reduced gradients are added to the sum. On one rank, a block's products do that themselves.
    const bool is_block = &part != &workload_.prologue && &part != &workload_.epilogue;
    const bool is_alone = strategy_.batches() * strategy_.tensor * strategy_.context == 1;
    const double shard = bytes.gradients / static_cast<double>(strategy_.shard);
    const double summing = is_block && is_alone ? 0 : 3 * shard / rates_.memory_bytes;
    // An accelerator communicates while it computes the block before or after.
    const auto exposed = [&](double seconds, double computing) {
      return cluster_.is_accelerator ? std::max(seconds - computing, 0.0) : seconds;
    };
    const double backward = exposed(gathering + reducing(bytes), cost.input + cost.weight);
    cost.forward += unsharding + exposed(gathering, cost.forward);
    cost.input += unsharding;
    cost.weight += backward + summing;
  }

  const Workload& workload_;
  const Cluster& cluster_;
  const Rates& rates_;
  const Strategy& strategy_;
};

std::vector<StageCost> costs_of_stages(Microbatch microbatch, const Workload& workload,
                                       const Cluster& cluster, const Strategy& strategy,
                                       const std::vector<Stage>& stages) {
  const Costing costing(workload, cluster, strategy);
  struct OfKind {
    StageCost kept;
    StageCost recomputed;
    Footprint footprint;
  };
  std::vector<OfKind> kinds;
  kinds.reserve(workload.kinds.size());
  for (const Part& kind : workload.kinds) {
    kinds.push_back({costing.of(kind, microbatch, false), costing.of(kind, microbatch, true),
                     footprint_of(kind, microbatch, workload, cluster, strategy)});
  }
  const std::size_t first_in_backward = first_block_in_backward(workload);
  std::vector<StageCost> costs;
  for (const Stage& stage : stages) {
    StageCost& cost = costs.emplace_back(kFree);
    double saved = 0;
    for (std::size_t block = stage.first; block < stage.stop; ++block) {
      const OfKind& kind = kinds[workload.blocks[block]];
      if (block < first_in_backward) {
        cost.forward += kind.kept.forward;
      } else if (is_recomputed(block, workload.blocks.size(), strategy.recompute)) {
        add(cost, kind.recomputed);
        saved += kind.footprint.recomputed.saved;
      } else {
        add(cost, kind.kept);
        saved += kind.footprint.kept.saved;
      }
    }
    cost.input += costing.offloading(saved, total(cost));
  }
  add(costs.front(), costing.of(workload.prologue, microbatch, false));
  add(costs.back(), costing.of(workload.epilogue, microbatch, false));
  add(costs.back(), costing.of_head(microbatch));
  return costs;
}

}  // namespace

StepTime::StepTime(const Workload& workload, const Cluster& cluster, const Strategy& strategy,
                   const std::vector<Stage>& stages)
    : schedule_(strategy.schedule),
      ranks_(static_cast<int>(strategy.pipeline)),
      scheduled_(strategy.microbatches(workload.data)) {
  const Data& data = workload.data;
  const auto rows = static_cast<double>(strategy.rows(data));
  const Microbatch usual{rows / static_cast<double>(scheduled_), data.length};
  const double long_share = static_cast<double>(data.long_rows) / static_cast<double>(data.rows);
  const double usual_count = (1 - long_share) * static_cast<double>(scheduled_);
  microbatches_ = usual_count + (long_share * rows);

  // The simulator takes one cost for all microbatches of a stage, so this is their mean.
  costs_.stages.assign(stages.size(), kFree);
  const auto include = [&](Microbatch microbatch, double count) {
    if (count == 0) return;
    const auto costs = costs_of_stages(microbatch, workload, cluster, strategy, stages);
    for (std::size_t i = 0; i < costs.size(); ++i) {
      add(costs_.stages[i], costs[i], count / microbatches_);
    }
  };
  include(usual, usual_count);
  include({1, data.long_length}, long_share * rows);

  const Costing costing(workload, cluster, strategy);
  const double hidden = hidden_bytes(usual.tokens(), workload, strategy);
  costs_.transfer = costing.sending(strategy.pipeline_group(), hidden);
  std::vector<double> busy(ranks_);
  for (std::size_t i = 0; i < stages.size(); ++i) busy[stages[i].rank] += total(costs_.stages[i]);
  const auto busiest = std::ranges::max_element(busy);
  busiest_ = *busiest;
  for (std::size_t i = 0; stages[i].rank != busiest - busy.begin(); ++i) {
    filling_ += costs_.stages[i].forward + costs_.transfer;
  }
  for (int rank = 0; rank < ranks_; ++rank) {
    update_ = std::max(update_, costing.updating(weights_on(rank, workload, stages)));
  }
}

double StepTime::bound() const { return filling_ + (microbatches_ * busiest_) + update_; }

double StepTime::seconds() const {
  if (ranks_ == 1) return bound();
  // Once the pipeline is full, each further microbatch adds what it costs the busiest rank.
  const auto simulated = static_cast<int>(std::min<std::int64_t>(scheduled_, 3L * ranks_));
  const auto plan = pipeline::make_plan(schedule_, ranks_, simulated);
  const double duration = pipeline::simulate(plan, costs_).duration;
  return duration + ((microbatches_ - simulated) * busiest_) + update_;
}

}  // namespace shardwise::planner
