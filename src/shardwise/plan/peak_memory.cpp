#include "shardwise/plan/peak_memory.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "shardwise/plan/footprint.h"
#include "shardwise/plan/logit_chunks.h"
#include "shardwise/plan/simulation.h"

namespace shardwise::planner {
namespace {

constexpr double kMiB = 1U << 20U;
constexpr double kFloatBytes = 4;
// The CPU allocator keeps up to a sixteenth more than is in use, and about half of that is usual.
constexpr double kAllocatorSlack = 1.0 / 32;
// A run ends by drawing its losses. A rank that has not been forked also unloads its libraries.
constexpr double kPlottingBytes = 30 * kMiB;
constexpr double kUnloadingBytes = 60 * kMiB;

Memory larger(const Memory& a, const Memory& b) { return b.total() > a.total() ? b : a; }

struct Footprints {
  Footprints(Microbatch size, const Workload& workload, const Cluster& cluster,
             const Strategy& strategy)
      : microbatch(size),
        prologue(footprint_of(workload.prologue, size, workload, cluster, strategy)),
        epilogue(footprint_of(workload.epilogue, size, workload, cluster, strategy)) {
    for (const Part& kind : workload.kinds) {
      kinds.push_back(footprint_of(kind, size, workload, cluster, strategy));
    }
    if (std::cmp_less(strategy.recompute, workload.blocks.size())) return;
    const double left = workload.recomputed_prologue;
    const Activations all = prologue.kept;
    prologue.kept = {left * all.saved, left * all.forward_peak, left * all.backward_peak};
  }

  // The largest of some figure over all parts.
  template <class Figure>
  double most(const Figure& figure) const {
    double found = std::max(figure(prologue), figure(epilogue));
    for (const Footprint& kind : kinds) found = std::max(found, figure(kind));
    return found;
  }

  Microbatch microbatch;
  Footprint prologue;
  Footprint epilogue;
  std::vector<Footprint> kinds;
};

Microbatch usual_microbatch(const Data& data, const Strategy& strategy) {
  return {static_cast<double>(std::min(strategy.micro_batch, strategy.rows(data))), data.length};
}

// The phases of a run on one rank. Each returns the memory at its own peak.
class Rank {
 public:
  Rank(int rank, const Workload& workload, const Cluster& cluster, const Strategy& strategy,
       const std::vector<Stage>& stages, const InFlight& in_flight)
      : workload_(workload),
        cluster_(cluster),
        strategy_(strategy),
        has_prologue_(stages.front().rank == rank),
        has_epilogue_(stages.back().rank == rank),
        heads_in_flight_(in_flight.in_last_stage),
        first_in_backward_(first_block_in_backward(workload)) {
    double own_stages = 0;
    for (const Stage& stage : stages) {
      if (stage.rank != rank) continue;
      ++own_stages;
      for (std::size_t block = stage.first; block < stage.stop; ++block) blocks_.push_back(block);
    }
    std::ranges::reverse(blocks_);
    in_flight_ = std::max(in_flight.on_rank.at(rank) / own_stages, 1.0);
    for (const auto& [weight, count] : weights_on(rank, workload, stages)) hold(*weight, count);
  }

  Memory loading() const {
    const double mapped = std::min(workload_.buffers.mapped + largest_stored_, state_.weights);
    const double files = cluster_.is_accelerator ? 0 : mapped;
    return {.weights = state_.weights, .other = files, .phase = "loading"};
  }

  // The probe computes in fp32, for which each unit widens its weights as it runs.
  Memory probing(const Footprints& row) const {
    const double widening = kFloatBytes / workload_.element_bytes;
    const auto widened = [&](const Part& part) {
      double bytes = 0;
      for (const Weight& weight : part.weights) {
        if (widening == 1 || (weight.is_tied && has_prologue_)) continue;
        bytes += kFloatBytes * weight.elements * strategy_.computed_share(weight);
      }
      return bytes;
    };
    double block = 0;
    for (const Part& kind : workload_.kinds) block = std::max(block, widened(kind));
    const double outer = (has_prologue_ ? widened(workload_.prologue) : 0) +
                         (has_epilogue_ ? widened(workload_.epilogue) : 0);
    const Head& head = workload_.head;
    const double logits = has_epilogue_ ? head.probed_rows * head.classes * kFloatBytes : 0;
    return with_slack({.weights = state_.weights,
                       .activations = std::max(widening * forward_peak(row), logits),
                       .other = unsharded(row) + outer + block,
                       .phase = "probing the model"});
  }

  Memory evaluating(const Footprints& parts) const {
    return with_slack({.weights = state_.weights,
                       .optimizer = state_.optimizer,
                       .activations = std::max(forward_peak(parts), logits(parts.microbatch)),
                       .other = unsharded(parts),
                       .phase = "evaluation"});
  }

  // Follows one microbatch through forward and backward. If it `accumulates`, the gradients of
  // earlier ones are there already, and otherwise they grow as its activations go.
  Memory training(const Footprints& parts, bool accumulates, std::string_view phase) const {
    const double head_gradient = has_epilogue_ ? fused_head_gradient() : 0;
    double saved = has_prologue_ ? parts.prologue.kept.saved : 0;
    for (const std::size_t block : blocks_) saved += activations_of(block, parts).saved;
    // What the other microbatches in flight have saved stays throughout.
    const double waiting = (in_flight_ - 1) * saved;
    const double waiting_heads = (heads_in_flight_ - 1) * head_gradient;
    double reduced = accumulates ? state_.gradients : 0;

    Memory peak;
    const auto reach = [&](double activations, double unreduced) {
      const double kept = strategy_.activation_budget.value_or(saved + waiting);
      peak = larger(peak, {.weights = state_.weights,
                           .gradients = reduced + waiting_heads + unreduced,
                           .optimizer = state_.optimizer,
                           .activations = std::min(saved + waiting, kept) + activations,
                           .other = unsharded(parts),
                           .phase = phase});
    };
    if (has_epilogue_) {
      const Activations& last = parts.epilogue.kept;
      reach(last.forward_peak + logits(parts.microbatch), head_workspace(parts.microbatch));
      reach(last.backward_peak, head_gradient);
    }
    // The outermost unit's gradients are reduced only when backward ends.
    const bool is_fused = workload_.head.is_fused;
    const double pending =
        !has_epilogue_ || is_fused ? head_gradient : parts.epilogue.whole_gradient;
    for (const std::size_t block : blocks_) {
      const Footprint& kind = parts.kinds[workload_.blocks[block]];
      const Activations own = activations_of(block, parts);
      saved -= own.saved;
      reach(std::max(own.forward_peak, own.backward_peak), pending + unreduced(kind));
      if (!accumulates) reduced += kind.gradient;
    }
    if (has_prologue_) {
      saved = 0;
      reach(std::max(parts.prologue.kept.forward_peak, parts.prologue.kept.backward_peak), pending);
    }
    reduced = state_.gradients;
    reach(0, accumulates || strategy_.batches() > 1 ? outer_gradient(parts) : 0);
    return with_slack(peak);
  }

  Memory updating() const {
    Memory memory = state_;
    memory.other = muon_workspace_;
    memory.phase = "the update";
    return with_slack(memory);
  }

  Memory exporting(double tensors) const {
    const double unloading = cluster_.ranks_per_host == 1 ? kUnloadingBytes : 0;
    const double plotting = kPlottingBytes / static_cast<double>(cluster_.ranks_per_host);
    return {.weights = state_.weights,
            .optimizer = state_.optimizer,
            .other = cluster_.is_accelerator ? 0 : std::max(tensors, unloading) + plotting,
            .phase = "the export"};
  }

 private:
  void hold(const Weight& weight, double count) {
    const double shard = weight.stored_bytes * strategy_.stored_share(weight);
    const double bytes = count * shard;
    state_.weights += bytes;
    largest_stored_ = std::max(largest_stored_, shard);
    if (!weight.is_trained) return;
    state_.gradients += bytes;
    state_.optimizer += weight.short_side > 0 ? bytes : 2 * bytes;
    if (weight.short_side == 0) return;
    // A rank holds the matrices that it sends, those that it has got, and the iteration's products.
    const double matrix = weight.short_side * weight.long_side * workload_.element_bytes;
    const double bucket = std::max(workload_.buffers.muon_bucket, matrix);
    // Under a journal, it computes a whole shard's new values before it writes them.
    const double new_values = cluster_.is_accelerator ? 0 : shard;
    muon_workspace_ = std::max(muon_workspace_, (2 * bucket) + (3 * matrix) + new_values);
  }

  // Pooled weights lie outside the allocator's heap.
  Memory with_slack(Memory memory) const {
    const double pooled = strategy_.pools_weights(cluster_) ? memory.weights : 0;
    memory.other += kAllocatorSlack * (memory.total() - pooled);
    return memory;
  }

  Activations activations_of(std::size_t block, const Footprints& parts) const {
    const Footprint& kind = parts.kinds[workload_.blocks[block]];
    if (block < first_in_backward_) return {.forward_peak = kind.kept.forward_peak};
    const bool is_again = is_recomputed(block, workload_.blocks.size(), strategy_.recompute);
    return is_again ? kind.recomputed : kind.kept;
  }

  static double forward_peak(const Footprints& parts) {
    return parts.most([](const Footprint& one) { return one.kept.forward_peak; });
  }

  // Both ends of the model are one unit, which has a tied weight once.
  double of_outer_unit(const Footprints& parts, double Footprint::* figure) const {
    const double first = has_prologue_ ? parts.prologue.*figure : 0;
    const double last = has_epilogue_ ? parts.epilogue.*figure : 0;
    const bool is_tied = std::ranges::any_of(workload_.epilogue.weights, &Weight::is_tied);
    return is_tied ? std::max(first, last) : first + last;
  }

  double outer_gradient(const Footprints& parts) const {
    return of_outer_unit(parts, &Footprint::whole_gradient);
  }

  // Gathering takes a buffer beside the unit, and another for the unit that is prefetched.
  double unsharded(const Footprints& parts) const {
    double block = 0;
    for (const Footprint& kind : parts.kinds) block = std::max(block, kind.unsharded);
    return of_outer_unit(parts, &Footprint::unsharded) +
           (strategy_.gathers_weights(cluster_) ? 2 * block : block);
  }

  // Outside shared memory, gradients are copied to a bucket, which travels during the next block.
  double unreduced(const Footprint& kind) const {
    if (strategy_.batches() == 1) return 0;
    const bool has_buckets =
        cluster_.is_accelerator || strategy_.shard_group().spans_hosts(cluster_);
    return (has_buckets ? 3 : 1) * kind.whole_gradient;
  }

  double own_classes() const {
    return workload_.head.classes / static_cast<double>(strategy_.tensor);
  }

  double all_logits(Microbatch microbatch) const {
    return microbatch.tokens() / static_cast<double>(strategy_.context) * own_classes();
  }

  double chunks(Microbatch microbatch) const {
    const auto most = static_cast<double>(logits_in_a_chunk(cluster_.is_accelerator));
    return std::ceil(all_logits(microbatch) / most);
  }

  // An accelerator's softmax makes a second copy. Unfused logits are in the epilogue's trace.
  double logits(Microbatch microbatch) const {
    if (!has_epilogue_ || !workload_.head.is_fused) return 0;
    const double copies = cluster_.is_accelerator ? 2 : 1;
    return copies * workload_.element_bytes * all_logits(microbatch) / chunks(microbatch);
  }

  // The fused loss makes the head's gradient in forward, and keeps it until backward ends.
  double fused_head_gradient() const {
    if (!workload_.head.is_fused || !workload_.head.is_trained) return 0;
    return own_classes() * workload_.width * workload_.element_bytes;
  }

  // Several chunks add up that gradient in fp32.
  double head_workspace(Microbatch microbatch) const {
    const double gradient = fused_head_gradient();
    const bool is_widened = chunks(microbatch) > 1 && workload_.element_bytes < kFloatBytes;
    return is_widened ? gradient * (1 + (kFloatBytes / workload_.element_bytes)) : gradient;
  }

  const Workload& workload_;
  const Cluster& cluster_;
  const Strategy& strategy_;
  bool has_prologue_;
  bool has_epilogue_;
  double heads_in_flight_;
  std::size_t first_in_backward_;
  double in_flight_ = 1;
  std::vector<std::size_t> blocks_;  // It has the last block first.
  Memory state_;
  double largest_stored_ = 0;
  double muon_workspace_ = 0;
};

// The ranks share the export's files. One that has a file reads a tensor at a time, and may convert
// it or merge an adapter. This is the mean over a host's ranks.
double export_buffers(const Workload& workload, const Cluster& cluster) {
  const std::vector<Stage> whole{{0, workload.blocks.size(), 0}};
  double all = 0;
  std::vector<double> sizes;
  for (const auto& [weight, count] : weights_on(0, workload, whole)) {
    all += kFloatBytes * count * weight->elements;
    const double both = (kFloatBytes * weight->elements) + weight->stored_bytes;
    sizes.insert(sizes.end(), static_cast<std::size_t>(count), both);
  }
  const auto files = static_cast<std::int64_t>(std::ceil(all / workload.buffers.exported_file));
  const auto writers = std::min({files, cluster.ranks_per_host, std::ssize(sizes)});
  std::ranges::partial_sort(sizes, sizes.begin() + writers, std::greater());
  return std::accumulate(sizes.begin(), sizes.begin() + writers, 0.0) /
         static_cast<double>(cluster.ranks_per_host);
}

// The ranks of a host are neighbours, so they belong to a few consecutive places in the pipeline.
Memory of_fullest_host(const std::vector<Memory>& ranks, const Cluster& cluster) {
  const std::int64_t alike = cluster.ranks() / std::ssize(ranks);
  Memory fullest;
  for (std::int64_t host = 0; host < cluster.hosts; ++host) {
    const std::int64_t first = host * cluster.ranks_per_host;
    const std::int64_t stop = first + cluster.ranks_per_host;
    Memory sum;
    Memory largest;
    for (std::int64_t place = first / alike; place * alike < stop; ++place) {
      const auto count =
          static_cast<double>(std::min(stop, (place + 1) * alike) - std::max(first, place * alike));
      const Memory& own = ranks[place];
      for (const auto figure : {&Memory::weights, &Memory::gradients, &Memory::optimizer,
                                &Memory::activations, &Memory::other}) {
        sum.*figure += count * own.*figure;
      }
      largest = larger(largest, own);
    }
    sum.phase = largest.phase;
    fullest = larger(fullest, sum);
    // Further hosts that lie wholly within the same place are like this one.
    host = std::max(host, (((first / alike) + 1) * alike / cluster.ranks_per_host) - 1);
  }
  return fullest;
}

}  // namespace

InFlight in_flight(pipeline::Family schedule, std::int64_t ranks, std::int64_t microbatches) {
  if (ranks == 1) return {};
  const auto count = static_cast<double>(microbatches);
  if (schedule == pipeline::Family::kGPipe) return {std::vector<double>(ranks, count), count};
  // The other schedules are in their steady state by then. The remainder shapes their last round.
  const std::int64_t enough = std::min(microbatches, (2 * ranks) + (microbatches % ranks));
  const auto plan =
      pipeline::make_plan(schedule, static_cast<int>(ranks), static_cast<int>(enough));
  pipeline::Costs costs{std::vector<pipeline::StageCost>(plan.stages(), {.activations = 0})};
  costs.stages.back().activations = 1;
  return {pipeline::simulate(plan).peak_activations,
          std::ranges::max(pipeline::simulate(plan, costs).peak_activations)};
}

Memory peak_memory(const Workload& workload, const Cluster& cluster, const Strategy& strategy,
                   const std::vector<Stage>& stages, const InFlight& in_flight) {
  const Data& data = workload.data;
  const auto at = [&](Microbatch size) { return Footprints(size, workload, cluster, strategy); };
  const Footprints usual = at(usual_microbatch(data, strategy));
  const Footprints row = at({1, data.length});
  const bool has_long_rows = data.longest > data.length;
  const Footprints longest = has_long_rows ? at({1, data.longest}) : row;
  const Footprints evaluated =
      data.longest_evaluated > data.length ? at({1, data.longest_evaluated}) : row;
  const bool accumulates =
      strategy.microbatches(data) > 1 || (has_long_rows && strategy.rows(data) > 1);
  // The longest rows of a batch run first, so one meets gradients only if a rank gets several.
  const bool follows =
      accumulates && (data.long_rows > strategy.batches() || strategy.pipeline > 1);
  const double exported = cluster.is_accelerator ? 0 : export_buffers(workload, cluster);

  std::vector<Memory> ranks;
  for (int place = 0; place < strategy.pipeline; ++place) {
    const Rank rank(place, workload, cluster, strategy, stages, in_flight);
    Memory peak = rank.training(usual, accumulates, "a step");
    if (has_long_rows) peak = larger(peak, rank.training(longest, follows, "the longest row"));
    for (const Memory& phase : {rank.updating(), rank.loading(), rank.probing(row),
                                rank.evaluating(evaluated), rank.exporting(exported)}) {
      peak = larger(peak, phase);
    }
    peak.other += cluster.rank_bytes;
    ranks.push_back(peak);
  }
  Memory peak = cluster.is_accelerator ? std::ranges::max(ranks, {}, &Memory::total)
                                       : of_fullest_host(ranks, cluster);
  peak.other += cluster.shared_bytes;
  return peak;
}

double least_activation_budget(const Workload& workload, const Cluster& cluster,
                               const Strategy& strategy) {
  const Data& data = workload.data;
  Strategy offloading = strategy;
  offloading.activation_budget = 0;
  double least = 0;
  for (const Microbatch size : {usual_microbatch(data, strategy), Microbatch{1, data.longest}}) {
    const Footprints parts(size, workload, cluster, offloading);
    least = std::max(least, parts.most([](const Footprint& one) { return one.kept.saved; }));
  }
  return least;
}

}  // namespace shardwise::planner
