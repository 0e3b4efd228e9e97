#pragma once

// Simulates a pipeline's plan, without running any stage.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "shardwise/plan/schedule.h"

namespace shardwise::pipeline {

// The cost of one microbatch in one stage, in any units. A whole backward costs `input` plus
// `weight`.
struct StageCost {
  double forward = 1;
  double input = 1;
  double weight = 1;
  double activations = 1;  // Held from the forward until the weight gradients are done.
};

// What a send does until its receive comes.
enum class Sends : std::uint8_t { kQueue, kBlock };

struct Costs {
  std::vector<StageCost> stages{};  // One for each stage, or none for the defaults.
  double transfer = 0;  // This is the time from one rank to another, during which both may compute.
  Sends sends = Sends::kQueue;
};

struct TimedAction {
  Action action;
  double start = 0;
  double stop = 0;
};
using Timeline = std::vector<TimedAction>;

struct Simulation {
  std::vector<Timeline> ranks;
  std::vector<double> peak_activations;  // There is one for each rank.
  double duration = 0;
  double bubble = 0;  // The share of all ranks' time in which they are idle.
};

// `plan` has all its transfers, or none. If it deadlocks, this throws std::invalid_argument with
// what each rank waits for. That does not depend on the costs, so a result is a proof.
Simulation simulate(const Plan& plan, const Costs& costs = {});

// A row of at most `width` characters for each rank, with "." where it is idle.
std::string draw(const Simulation& simulation, int width = 100);

}  // namespace shardwise::pipeline
