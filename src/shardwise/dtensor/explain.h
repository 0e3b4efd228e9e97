#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardwise/dtensor/call.h"
#include "shardwise/dtensor/plan.h"

namespace shardwise::dtensor {

// How one op ran on this rank.
struct Explanation {
  std::string op;
  std::string rule;  // The rule is empty if the op ran whole.
  // "(4, 6) S(0)", with "-> R" after an input that was redistributed.
  std::vector<std::string> inputs{};
  std::vector<std::string> outputs{};
  std::int64_t bytes_received = 0;
  bool is_fallback = false;
};

// Between these two, the ops that any thread runs on DTensors are noted.
void start_explaining();
std::vector<Explanation> stop_explaining();
bool is_explaining();

// Calls `execute`, and notes how the op ran.
void execute_and_explain(Call& call, const Plan& plan);

}  // namespace shardwise::dtensor
