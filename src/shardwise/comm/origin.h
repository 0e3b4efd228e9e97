#pragma once

// Where in the program this thread's collectives come from.

#include <string>

namespace shardwise::comm {

// While it lives, calls on the shardwise backend carry `label`, which the ranks compare like the
// rest of a call and which error messages quote. Tracers put them down to `module`, if given.
class ScopedLabel {
 public:
  explicit ScopedLabel(std::string label, std::string module = {});
  ScopedLabel(const ScopedLabel&) = delete;
  ScopedLabel& operator=(const ScopedLabel&) = delete;
  ~ScopedLabel();

 private:
  std::string outer_label_;
  std::string outer_module_;
};

// Says whether an optimizer's step runs from now on, and returns whether one did.
bool set_optimizing(bool is_optimizing);

class OptimizerPhase {
 public:
  OptimizerPhase() = default;
  OptimizerPhase(const OptimizerPhase&) = delete;
  OptimizerPhase& operator=(const OptimizerPhase&) = delete;
  ~OptimizerPhase() { set_optimizing(was_optimizing_); }

 private:
  bool was_optimizing_ = set_optimizing(true);
};

// Says that the forward of `module` runs from now on; "" is none. The backward of the autograd
// nodes that it makes is put down to it too.
void enter_module(std::string module);

const std::string& current_label();
std::string current_module();
// "backward", "optimizer", or else "forward".
const char* current_phase();

}  // namespace shardwise::comm
