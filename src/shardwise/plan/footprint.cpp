#include "shardwise/plan/footprint.h"

#include <algorithm>
#include <vector>

namespace shardwise::planner {
namespace {

// Replays the allocations of a trace at another size.
Activations replay(const Trace& trace, double tokens, const Strategy& strategy, bool keeps_cheap) {
  const auto end = static_cast<int>(trace.allocations.size());
  std::vector<double> changes(trace.allocations.size() + 1);
  Activations found;
  double largest_cheap = 0;
  for (const Allocation& one : trace.allocations) {
    const double growth = one.scaling == Scaling::kFixed ? 1 : tokens / trace.length;
    const double bytes = one.bytes * growth / strategy.divisor(one.scaling);
    const bool is_saved = one.born < trace.backward && one.freed > trace.backward;
    const bool is_dropped = is_saved && one.is_cheap && !keeps_cheap;
    if (is_dropped) largest_cheap = std::max(largest_cheap, bytes);
    if (is_saved && !is_dropped) found.saved += bytes;
    changes[one.born] += bytes;
    changes[is_dropped ? trace.backward : std::min(one.freed, end)] -= bytes;
  }
  double live = 0;
  found.backward_peak = found.saved;
  for (int time = 0; time < end; ++time) {
    live += changes[time];
    double& peak = time < trace.backward ? found.forward_peak : found.backward_peak;
    peak = std::max(peak, live);
  }
  found.backward_peak += largest_cheap;
  // Context parallelism saves attention's operands both before and after it has exchanged them.
  const double exchanged = strategy.context > 1 ? attention_bytes(trace, tokens, strategy) : 0;
  return {found.saved + exchanged, found.forward_peak + exchanged, found.backward_peak + exchanged};
}

}  // namespace

double hidden_bytes(double tokens, const Workload& workload, const Strategy& strategy) {
  return tokens * workload.width * workload.element_bytes / strategy.divisor(Scaling::kWhole);
}

double attention_bytes(const Trace& trace, double tokens, const Strategy& strategy) {
  double bytes = 0;
  for (const Operation& one : trace.operations) {
    const bool is_forward = one.pass == Operation::Pass::kForward;
    if (one.kind == Operation::Kind::kAttention && is_forward) bytes += one.bytes;
  }
  return bytes * tokens / trace.length / strategy.divisor(Scaling::kSplit);
}

Footprint footprint_of(const Part& part, Microbatch microbatch, const Workload& workload,
                       const Cluster& cluster, const Strategy& strategy) {
  const Trace& trace = microbatch.length > workload.data.length ? part.longest : part.usual;
  // DTensors and hooks for saved tensors see all that is saved. See ops/saved_activation.h.
  const bool keeps_cheap = cluster.is_accelerator || strategy.tensor * strategy.context > 1 ||
                           strategy.activation_budget.has_value();
  const double hidden = hidden_bytes(microbatch.tokens(), workload, strategy);
  Footprint found{.kept = replay(trace, microbatch.tokens(), strategy, keeps_cheap),
                  .recomputed = replay(trace, microbatch.tokens(), strategy, true)};
  Activations& again = found.recomputed;
  again = {hidden, again.forward_peak, hidden + std::max(again.forward_peak, again.backward_peak)};
  // The gradient of the part's output comes from the next part.
  found.kept.backward_peak += hidden;
  again.backward_peak += hidden;

  for (const Weight& weight : part.weights) {
    const bool is_spread = weight.is_expert && strategy.expert > 1;
    const bool is_copied = weight.compute_bytes != weight.stored_bytes ||
                           (strategy.gathers_weights(cluster) && !is_spread);
    if (is_copied) found.unsharded += weight.compute_bytes * strategy.computed_share(weight);
    if (!weight.is_trained) continue;
    found.whole_gradient += weight.stored_bytes * strategy.computed_share(weight);
    found.gradient += weight.stored_bytes * strategy.stored_share(weight);
  }
  return found;
}

}  // namespace shardwise::planner
