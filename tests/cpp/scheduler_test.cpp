// Tasks here touch plain memory in the pattern of the real ones, so ThreadSanitizer reports any
// dependency that a graph lacks or the scheduler does not keep.

#include "shardwise/moe/scheduler.h"

#include <array>
#include <stdexcept>
#include <thread>

#include <gtest/gtest.h>

#include "job.h"
#include "random_demand.h"

namespace shardwise::moe {
namespace {

using tasks::Kind;
using tasks::Task;
using tiling::Demand;
using Numbers = std::vector<std::int64_t>;

constexpr std::size_t kScoreboardBytes = shm::kMiB;

void run(Scheduler& scheduler, int workers, const std::function<void(const Task&)>& execute) {
  {
    std::vector<std::jthread> threads;
    threads.reserve(workers);
    for (int i = 0; i < workers; ++i) threads.emplace_back([&, i] { scheduler.work(i, execute); });
  }
  scheduler.finish();
}

// A layer in which every token and weight is 1, and each sum therefore counts its terms.
class CountingLayer {
 public:
  CountingLayer(Demand wanted, bool is_backward)
      : demand_(std::move(wanted)),
        tiling_(tiling::plan(demand_, true)),
        graph_(is_backward ? tasks::backward(demand_, tiling_, {})
                           : tasks::forward(demand_, tiling_)),
        tokens_(demand_.tokens()),
        outputs_(demand_.tokens()),
        results_(demand_.rows()),
        weights_(demand_.experts(), 1),
        values_(tiling_.tiles.size()),
        sums_(demand_.experts()),
        loans_(tiling_.loans.size()),
        token_of_row_(demand_.rows()),
        row_of_token_(demand_.tokens()) {
    for (int source = 0, token = 0; source < demand_.ranks(); ++source) {
      for (std::int64_t expert = 0; expert < demand_.experts(); ++expert) {
        const Interval rows = demand_.rows_of(expert, source);
        for (std::int64_t row = rows.start; row < rows.stop; ++row, ++token) {
          token_of_row_[row] = token;
          row_of_token_[token] = row;
        }
      }
    }
  }

  const tasks::Graph& graph() const { return graph_; }

  void execute(const Task& task) {
    if (is_on_tile(task.kind)) {
      compute(task.kind, tiling_.tiles[task.item], values_[task.item]);
    } else if (task.kind == Kind::kCollect) {
      for (std::size_t loan = 0; loan < loans_.size(); ++loan) {
        if (tiling_.loans[loan] != task.item) continue;
        for (const int i : {0, 1}) sums_[task.item][i] += loans_[loan][i];
      }
    } else {
      const Interval own = demand_.tokens_of(task.rank);
      const std::int64_t first = own.start + (task.item * tasks::kBlockTokens);
      for (auto token = first; token < std::min(first + tasks::kBlockTokens, own.stop); ++token) {
        if (task.kind == Kind::kPublish) tokens_[token] = 1;
        if (task.kind == Kind::kCombine) outputs_[token] = results_[row_of_token_[token]];
      }
    }
  }

  // As an optimizer would, it then changes the weights while other ranks may still be at work.
  void check_and_update(int rank, bool is_backward) {
    const Interval own = demand_.tokens_of(rank);
    for (std::int64_t token = own.start; token < own.stop; ++token) ASSERT_EQ(outputs_[token], 1);
    const Interval experts = demand_.experts_of(rank);
    for (std::int64_t expert = experts.start; expert < experts.stop; ++expert) {
      const std::int64_t rows = is_backward ? demand_.rows_of(expert).size() : 0;
      ASSERT_EQ(sums_[expert], (std::array{rows, rows}));
      weights_[expert] = 0;
    }
  }

 private:
  struct Values {
    std::int64_t fetched = 0;
    std::int64_t gradients = 0;
    std::int64_t product = 0;
    std::int64_t activated = 0;
  };

  void compute(Kind kind, const tiling::Tile& tile, Values& values) {
    auto& sums = tile.loan ? loans_[*tile.loan] : sums_[tile.expert];
    if (kind == Kind::kDispatch || kind == Kind::kDispatchGradient) {
      for (std::int64_t row = tile.rows.start; row < tile.rows.stop; ++row) {
        (kind == Kind::kDispatch ? values.fetched : values.gradients) +=
            tokens_[token_of_row_[row]];
      }
    }
    if (kind == Kind::kGateUp) values.product = values.fetched * weights_[tile.expert];
    if (kind == Kind::kDownInputGradient) values.product = values.gradients * weights_[tile.expert];
    if (kind == Kind::kActivation || kind == Kind::kActivationGradient) {
      values.activated = values.product / tile.rows.size();
    }
    if (kind == Kind::kDown || kind == Kind::kGateUpInputGradient) {
      std::fill_n(results_.begin() + tile.rows.start, tile.rows.size(),
                  values.activated * weights_[tile.expert]);
    }
    if (kind == Kind::kDownWeightGradient) sums[0] += values.gradients * values.activated;
    if (kind == Kind::kGateUpWeightGradient) sums[1] += values.fetched * values.activated;
  }

  Demand demand_;
  tiling::Tiling tiling_;
  tasks::Graph graph_;
  Numbers tokens_;
  Numbers outputs_;
  Numbers results_;
  Numbers weights_;
  std::vector<Values> values_;
  std::vector<std::array<std::int64_t, 2>> sums_;
  std::vector<std::array<std::int64_t, 2>> loans_;
  Numbers token_of_row_;
  Numbers row_of_token_;
};

TEST(Scheduler, KeepsEveryDependencyPassAfterPass) {
  std::mt19937 random(0);
  for (int ranks = 1; ranks <= 4; ++ranks) {
    std::vector<CountingLayer> layers;
    layers.reserve(60);
    for (int i = 0; i < 60; ++i) {
      layers.emplace_back(testing::random_demand(random, ranks, 2500), i % 2 == 1);
    }
    testing::run_as_threads(testing::Hosts(ranks), [&](transport::Communicator& member) {
      const auto memory = member.allocate(kScoreboardBytes);
      for (std::uint64_t pass = 0; pass < layers.size(); ++pass) {
        CountingLayer& layer = layers[pass];
        member.barrier();
        Scheduler scheduler(layer.graph(), {{memory->data(), memory->size()}, ranks},
                            member.status_table(), {pass + 1, "a pass", std::chrono::minutes(1)});
        run(scheduler, static_cast<int>(1 + (pass % 3)),
            [&](const Task& task) { layer.execute(task); });
        layer.check_and_update(member.rank(), pass % 2 == 1);
      }
    });
  }
}

// Rank 1 calls `trouble` in place of its first product. Returns what each rank's pass threw.
std::array<std::string, 3> errors_after(const std::function<void()>& trouble,
                                        shm::Duration timeout) {
  const Demand demand({3, 3, 3}, {{1, 1, 1}, {1, 1, 1}, {1, 1, 1}});
  const tasks::Graph graph = tasks::forward(demand, tiling::plan(demand, false));
  std::array<std::string, 3> errors;
  testing::run_as_threads(testing::Hosts(3), [&](transport::Communicator& member) {
    const auto memory = member.allocate(kScoreboardBytes);
    Scheduler scheduler(graph, {{memory->data(), memory->size()}, 3}, member.status_table(),
                        {1, "a pass", timeout});
    try {
      run(scheduler, 2, [&](const Task& task) {
        if (task.rank == 1 && task.kind == Kind::kGateUp) trouble();
      });
    } catch (const std::runtime_error& error) {
      errors[member.rank()] = error.what();
    }
  });
  return errors;
}

TEST(Scheduler, AFailedTaskFailsEveryRank) {
  const auto errors =
      errors_after([] { throw std::runtime_error("no memory"); }, std::chrono::minutes(1));
  EXPECT_EQ(errors[1], "no memory");
  for (const int rank : {0, 2}) {
    EXPECT_TRUE(errors[rank].starts_with("rank 1 failed: gave up")) << errors[rank];
    EXPECT_NE(errors[rank].find("no memory"), std::string::npos);
  }
}

TEST(Scheduler, BlamesTheRankThatIsStuckAndNotThoseThatWait) {
  const auto errors = errors_after([] { std::this_thread::sleep_for(std::chrono::seconds(3)); },
                                   std::chrono::seconds(1));
  for (const int rank : {0, 2}) {
    EXPECT_TRUE(errors[rank].starts_with("rank 1 failed: did not arrive")) << errors[rank];
  }
}

}  // namespace
}  // namespace shardwise::moe
