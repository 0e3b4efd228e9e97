#pragma once

// Runs any plan on the ranks of a 1-D mesh, over any c10d backend.
//
//   Executor executor(make_plan(Family::kOneFOneB, 2, 4), mesh);
//   const at::Tensor loss = executor.run({.forward = [&](int stage, int microbatch, Tensors in) {
//     return stage == 0 ? Tensors{first(x[microbatch])} : Tensors{loss_of(in[0], y[microbatch])};
//   }});

#include <functional>
#include <optional>
#include <vector>

#include "shardwise/pipeline/ties.h"
#include "shardwise/plan/simulation.h"

namespace shardwise::pipeline {

struct Step {
  // Gets the outputs of the stage before. The last stage returns the microbatch's term of the loss,
  // or nothing if there is none.
  std::function<Tensors(int stage, int microbatch, Tensors inputs)> forward;
  // `has_backward` and `microbatches` are the same on all ranks. There may be fewer microbatches
  // than the plan has.
  bool has_backward = true;
  std::optional<int> microbatches{};
  std::vector<Tie> ties{};
  // Ranks that run the last stage on other samples. The returned loss is the mean over them.
  std::vector<comm::Group> replicas{};
  // All other groups in which this rank's stages communicate. If the step fails, this rank gives up
  // on them, since their ranks would wait for it in vain.
  std::vector<comm::Group> companions{};
};

class Executor {
 public:
  // Throws std::invalid_argument if `plan` is incomplete or would deadlock. Communicates nothing.
  Executor(Plan plan, DeviceMesh pipeline_mesh);

  // Adds to the weights' gradients, and returns the sum of the terms, the same on all ranks.
  // Collective. If a stage throws, the ranks finish the transfers that the plan has left, so the
  // mesh stays usable. Then its own rank throws the same, and the others a RankFailedError.
  at::Tensor run(const Step& step);

  // The mean seconds that each stage took on its host in the last step. Collective.
  std::vector<StageCost> measured_costs() const;

 private:
  class Run;

  Program program_for(int microbatches, bool has_backward) const;

  Plan plan_;
  DeviceMesh pipeline_mesh_;
  std::vector<int> placement_;
  int microbatches_;
  Program whole_step_;
  std::vector<StageCost> measured_;
  bool are_ties_equal_ = false;
};

}  // namespace shardwise::pipeline
