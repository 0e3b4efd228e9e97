#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardwise/comm/lifecycle.h"
#include "shardwise/fsdp/forward_trace.h"
#include "shardwise/fsdp/gradients.h"
#include "shardwise/fsdp/options.h"
#include "shardwise/fsdp/weights.h"

namespace shardwise::fsdp {

// A *unit* is a set of parameters that are unsharded together and whose gradients are reduced
// together. Bracket the code that uses them with `enter` and `leave`; backward then takes care of
// itself. All ranks must enter the same units in the same order.
//
//   unit->enter();                          // The slots now hold full weights.
//   const at::Tensor y = block.forward(x);
//   unit->leave({y});                       // They hold DTensors again.
class Unit : public std::enable_shared_from_this<Unit> {
 public:
  // `nested` are the units that are entered within this one. A unit for several modules that run
  // one after another has that many `members`, and stays unsharded from the first to the last.
  // Collective. Must be owned by a shared_ptr.
  Unit(std::string name, std::vector<Slot> slots, const DeviceMesh& mesh, const Options& options,
       std::vector<std::shared_ptr<Unit>> nested = {}, int members = 1);
  Unit(const Unit&) = delete;
  Unit& operator=(const Unit&) = delete;
  ~Unit();

  void enter();
  // `outputs` are all tensors that the loss may depend on. Call this after an exception too.
  void leave(std::span<const at::Tensor> outputs, int member = 0);

  // Calls `forward()` between `enter` and `leave`, for code with one output.
  at::Tensor run(const std::function<at::Tensor()>& forward);

  // Puts copies of the whole parameters in the slots, until `reshard` or the next forward.
  void unshard();
  void reshard();

  // Ranks compare names to tell units of one shape apart.
  const std::string& name() const { return name_; }
  void rename(std::string name) { name_ = std::move(name); }

  Weights& weights() { return weights_; }
  Gradients& gradients() { return gradients_; }

  bool reshard_after_forward;

 private:
  class Forward;

  // The unit's state from the first `enter` to the last `leave`.
  struct Scope {
    std::optional<ForwardTrace::Visit> visit{};  // There is no visit if autograd is not recording.
    std::vector<bool> has_run{};                 // This has a flag for each member.
    bool awaits_backward = false;
    bool has_leaked = false;  // A full weight, or a view of one, was returned.
  };

  void collect(std::vector<std::shared_ptr<Unit>>& units);
  void begin_scope();
  void end_scope();
  void release();

  std::string name_;
  DeviceMesh mesh_;
  Weights weights_;
  Gradients gradients_;
  std::vector<std::shared_ptr<Unit>> nested_;
  int members_;

  Forward* forward_ = nullptr;            // The outermost forward that this unit is part of now.
  std::unique_ptr<Forward> own_forward_;  // Set if this unit is the outermost.
  std::vector<Unit*> last_order_;         // The visits of its last such forward, for prefetching.
  std::optional<Scope> scope_;
  int depth_ = 0;
  bool is_unsharded_by_hand_ = false;
  lifecycle::Registration teardown_;
};

// Makes a unit of the weights in these variables, which must outlive it. They are replaced by
// DTensors with the first rank's values, so create the optimizer afterwards. Collective.
std::shared_ptr<Unit> fully_shard(std::string name,
                                  const std::vector<std::reference_wrapper<at::Tensor>>& weights,
                                  const DeviceMesh& mesh, const Options& options = {},
                                  std::vector<std::shared_ptr<Unit>> nested = {});

}  // namespace shardwise::fsdp
