#include "shardwise/plan/search.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

#include "shardwise/plan/step_time.h"

namespace shardwise::planner {
namespace {

using pipeline::Family;

// Times that differ by less than this share count as equal, since no estimate is finer.
constexpr double kAsFast = 0.02;
// No device multiplies faster with more tokens in a microbatch than this.
constexpr double kMostTokens = 1U << 17U;
constexpr double kBudgetUnit = 1U << 20U;

// The value that is set, or else the divisors of `whole` up to `most`.
std::vector<std::int64_t> choices(std::optional<std::int64_t> set, std::int64_t whole,
                                  std::int64_t most = std::numeric_limits<std::int64_t>::max()) {
  if (set) return whole % *set == 0 ? std::vector{*set} : std::vector<std::int64_t>{};
  std::vector<std::int64_t> divisors;
  for (std::int64_t divisor = 1; divisor <= std::min(whole, most); ++divisor) {
    if (whole % divisor == 0) divisors.push_back(divisor);
  }
  return divisors;
}

// Each step of this replaces every layout by its variants in one more key.
std::vector<Strategy> layouts_on(const Cluster& cluster, const Limits& limits,
                                 const Constraints& set) {
  std::vector<Strategy> layouts{{.pooled = set.pooled, .activation_budget = set.activation_budget}};
  const auto vary = [&](auto key, const auto& values_for) {
    std::vector<Strategy> varied;
    for (Strategy layout : layouts) {
      for (const auto value : values_for(layout)) {
        layout.*key = value;
        varied.push_back(layout);
      }
    }
    layouts = std::move(varied);
  };
  const auto left = [&](const Strategy& one) {
    return cluster.ranks() / (one.tensor * one.context * one.pipeline * one.replicate);
  };
  vary(&Strategy::tensor, [&](const Strategy& one) {
    auto sizes = choices(set.tensor, left(one), cluster.ranks_per_host);
    std::erase_if(sizes,
                  [&](std::int64_t size) { return !set.tensor && limits.heads % size != 0; });
    return sizes;
  });
  vary(&Strategy::context, [&](const Strategy& one) {
    return choices(set.context, left(one), limits.allows_context ? limits.heads / one.tensor : 1);
  });
  vary(&Strategy::pipeline, [&](const Strategy& one) {
    return choices(set.pipeline, left(one),
                   std::max<std::int64_t>(std::ssize(limits.stage_costs), 1));
  });
  vary(&Strategy::replicate,
       [&](const Strategy& one) { return choices(set.replicate, left(one)); });
  vary(&Strategy::shard, [&](const Strategy& one) {
    const bool is_allowed = set.shard.value_or(left(one)) == left(one);
    return std::vector<std::int64_t>(is_allowed ? 1 : 0, left(one));
  });
  vary(&Strategy::expert,
       [&](const Strategy& one) { return choices(set.expert, one.batches(), limits.experts); });
  vary(&Strategy::sequence, [&](const Strategy& one) {
    return set.sequence || one.tensor == 1 ? std::vector{set.sequence.value_or(false)}
                                           : std::vector{false, true};
  });
  vary(&Strategy::schedule, [&](const Strategy& one) {
    if (set.schedule || one.pipeline == 1) return std::vector{set.schedule.value_or(one.schedule)};
    // Gathered weights would travel in both halves of a split backward.
    std::vector schedules{Family::kOneFOneB, Family::kInterleaved, Family::kGPipe};
    if (!one.gathers_weights(cluster)) schedules.push_back(Family::kZeroBubbleV);
    return schedules;
  });
  return layouts;
}

std::vector<std::int64_t> micro_batches_for(const Strategy& layout, const Data& data) {
  const std::int64_t rows = layout.rows(data);
  const double most = kMostTokens * layout.divisor(Scaling::kWhole) / data.length;
  std::vector<std::int64_t> sizes{1};
  for (std::int64_t size = 2; size <= rows && static_cast<double>(size) <= most; ++size) {
    const bool is_power_of_two = std::has_single_bit(static_cast<std::uint64_t>(size));
    if (is_power_of_two || rows % size == 0) sizes.push_back(size);
  }
  return sizes;
}

// Of two layouts that are about as fast, the one that splits the model in fewer ways is better.
// Spreading experts does not count, since its scheduler gains more than the trace shows.
double complexity(const Estimate& estimate) {
  const Strategy& one = estimate.strategy;
  const std::array splits{one.pipeline > 1, one.context > 1, one.tensor > 1, one.sequence,
                          one.activation_budget.has_value()};
  return static_cast<double>(std::ranges::count(splits, true));
}

double size_of(const Estimate& estimate) { return estimate.memory.total(); }

// Moves the best to the front, then the best of the rest, and so on for `count` places. Among those
// that are about as fast as the fastest, the best has the lowest `tie_breaker`.
void rank_best(std::vector<Estimate>& estimates, std::size_t count,
               double (*tie_breaker)(const Estimate&)) {
  for (std::size_t place = 0; place < std::min(count, estimates.size()); ++place) {
    const auto rest = std::span(estimates).subspan(place);
    double fastest = std::numeric_limits<double>::infinity();
    for (const Estimate& one : rest) {
      if (one.fits) fastest = std::min(fastest, one.step_seconds);
    }
    const auto best = std::ranges::min_element(rest, {}, [&](const Estimate& one) {
      const bool is_fast = one.fits && one.step_seconds <= (1 + kAsFast) * fastest;
      return std::tuple(!is_fast, is_fast ? tie_breaker(one) : size_of(one), one.step_seconds);
    });
    std::rotate(rest.begin(), best, best + 1);
  }
  estimates.resize(std::min(count, estimates.size()));
}

class Search {
 public:
  Search(const Workload& workload, const Constraints& set, std::size_t count)
      : workload_(workload), set_(set), count_(count) {}

  void consider(const Cluster& cluster, std::size_t index, const Strategy& layout) {
    const std::vector<Stage>& stages = stages_for(layout);
    if (stages.empty()) return;
    const std::vector<Strategy> variants = variants_of(layout);
    // Saving memory only costs time, so these bound all that `fitted` may come to.
    const auto is_ruled_out = [&](const Strategy& one) {
      return is_too_slow(StepTime(workload_, cluster, one, stages).bound());
    };
    if (std::ranges::all_of(variants, is_ruled_out)) return;

    Cluster nominal = cluster;
    nominal.speeds = cluster.nominal_speeds;
    std::vector<Estimate> estimates;
    for (const Strategy& variant : variants) {
      // If a microbatch is too large, so is the next, unless that saves accumulating gradients.
      const bool is_too_large = !estimates.empty() && !estimates.back().fits;
      if (is_too_large && variant.microbatches(workload_.data) > 1) continue;
      Estimate& estimate = estimates.emplace_back(fitted(cluster, variant, stages));
      estimate.step_seconds = StepTime(workload_, nominal, estimate.strategy, stages).bound();
    }
    const auto is_hopeless = [&](const Estimate& one) {
      return !one.fits || is_ruled_out(one.strategy);
    };
    const bool is_contender = !std::ranges::all_of(estimates, is_hopeless);
    if (!is_contender && times_.size() >= count_) return;
    for (Estimate& one : estimates) {
      if (one.fits) one.step_seconds = StepTime(workload_, nominal, one.strategy, stages).seconds();
    }
    const auto keeps_all = [](const Estimate& one) {
      return one.fits && !one.strategy.activation_budget;
    };
    if (std::ranges::any_of(estimates, keeps_all)) std::erase_if(estimates, std::not_fn(keeps_all));
    rank_best(estimates, 1, size_of);
    Estimate& best = found_.emplace_back(estimates.front());
    best.cluster = index;
    if (!best.fits) return;
    best.step_seconds = StepTime(workload_, cluster, best.strategy, stages).seconds();
    times_.insert(std::ranges::upper_bound(times_, best.step_seconds), best.step_seconds);
  }

  std::vector<Estimate> best(std::span<const Cluster> clusters) {
    rank_best(found_, count_, complexity);
    for (Estimate& one : found_) {
      const Strategy& strategy = one.strategy;
      one.step_seconds =
          StepTime(workload_, clusters[one.cluster], strategy, stages_for(strategy)).seconds();
    }
    return found_;
  }

 private:
  // The layout with each microbatch that gives its pipeline enough of them.
  std::vector<Strategy> variants_of(Strategy layout) const {
    const Data& data = workload_.data;
    const auto ranks = static_cast<int>(layout.pipeline);
    const int fewest = ranks == 1 ? 1 : pipeline::fewest_microbatches(layout.schedule, ranks);
    layout.recompute = set_.recompute.value_or(0);
    std::vector<Strategy> variants;
    for (const std::int64_t size :
         set_.micro_batch ? std::vector{*set_.micro_batch} : micro_batches_for(layout, data)) {
      layout.micro_batch = size;
      if (layout.microbatches(data) >= fewest) variants.push_back(layout);
    }
    return variants;
  }

  bool is_too_slow(double seconds) const {
    return times_.size() >= count_ && seconds > (1 + kAsFast) * times_[count_ - 1];
  }

  // Recomputes as few blocks as it takes to fit, and offloads only if all of them are not enough.
  Estimate fitted(const Cluster& cluster, Strategy strategy, const std::vector<Stage>& stages) {
    const InFlight& waiting = in_flight_for(strategy);
    const auto estimate_of = [&](const Strategy& one) {
      const Memory memory = peak_memory(workload_, cluster, one, stages, waiting);
      const bool fits = (1 + kMemoryMargin) * memory.total() <= cluster.memory;
      return Estimate{.strategy = one, .memory = memory, .fits = fits};
    };
    const auto recomputing = [&](std::int64_t blocks) {
      strategy.recompute = blocks;
      return estimate_of(strategy);
    };
    const Estimate plain = estimate_of(strategy);
    if (plain.fits) return plain;

    Estimate least = plain;
    if (const Limits& limits = workload_.limits; !set_.recompute && limits.allows_recomputation) {
      const auto all = std::ssize(workload_.blocks);
      // Recomputing the last block too saves only in a pipeline, or with a vision encoder.
      std::vector<std::int64_t> counts(limits.recomputes_by_block ? all - 1 : 0);
      std::iota(counts.begin(), counts.end(), 1);
      const auto is_too_few = [&](std::int64_t blocks) { return !recomputing(blocks).fits; };
      if (!counts.empty() && !is_too_few(counts.back())) {
        return recomputing(*std::ranges::partition_point(counts, is_too_few));
      }
      const Estimate whole = recomputing(all);
      if (whole.fits) return whole;
      if (whole.memory.total() < plain.memory.total()) least = whole;
    }
    if (!set_.may_offload || set_.activation_budget) return least;
    strategy = least.strategy;
    const double budget = least_activation_budget(workload_, cluster, strategy);
    strategy.activation_budget = std::ceil(budget / kBudgetUnit) * kBudgetUnit;
    const Estimate offloading = estimate_of(strategy);
    return offloading.memory.total() < least.memory.total() ? offloading : least;
  }

  const std::vector<Stage>& stages_for(const Strategy& layout) {
    const auto [entry, is_new] = stages_.try_emplace({layout.schedule, layout.pipeline});
    if (is_new) entry->second = stages_of(workload_, layout);
    return entry->second;
  }

  const InFlight& in_flight_for(const Strategy& strategy) {
    const std::int64_t count = strategy.microbatches(workload_.data);
    const auto [entry, is_new] =
        in_flight_.try_emplace({strategy.schedule, strategy.pipeline, count});
    if (is_new) entry->second = in_flight(strategy.schedule, strategy.pipeline, count);
    return entry->second;
  }

  const Workload& workload_;
  const Constraints& set_;
  std::size_t count_;
  std::vector<Estimate> found_;
  std::vector<double> times_;  // Those of the layouts that fit, in order.
  std::map<std::pair<Family, std::int64_t>, std::vector<Stage>> stages_;
  std::map<std::tuple<Family, std::int64_t, std::int64_t>, InFlight> in_flight_;
};

}  // namespace

std::vector<Estimate> search(const Workload& workload, std::span<const Cluster> clusters,
                             const Constraints& constraints, std::size_t count) {
  Search state(workload, constraints, count);
  for (std::size_t index = 0; const Cluster& cluster : clusters) {
    if (cluster.ranks() == 1 || workload.limits.allows_ranks) {
      for (const Strategy& layout : layouts_on(cluster, workload.limits, constraints)) {
        state.consider(cluster, index, layout);
      }
    }
    ++index;
  }
  return state.best(clusters);
}

}  // namespace shardwise::planner
