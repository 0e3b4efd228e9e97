#pragma once

#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shardwise/fsdp/options.h"
#include "shardwise/fsdp/strategy.h"

namespace shardwise::fsdp {

// The parameters of one unit, and the switching of its slots between parameters and wholes.
class Weights {
 public:
  // Puts the parameters in their slots. `name` must outlive this.
  Weights(std::vector<Slot> slots, const DeviceMesh& mesh, const Options& options,
          const std::string& name);

  const std::vector<std::shared_ptr<Parameter>>& parameters() const { return parameters_; }
  bool is_pooled() const { return is_pooled_; }
  bool is_exposed() const { return exposures_ > 0; }
  bool any_requires_grad() const;

  // Catches up with whatever was done to the parameters and slots, and forgets wholes made before.
  // Collective if shapes or dtypes have changed. Parameters on the meta device are left for later.
  void refresh();
  void check_materialized() const;

  void prefetch();
  void cancel_prefetch() { strategy_->cancel(); }

  // New wholes, one for each parameter, with no history. Collective unless their memory is current.
  std::vector<at::Tensor> unshard();
  // Frees the private copies, unless the wholes are in the slots.
  void reshard();
  // Whether `tensor` is a whole or a view of one.
  bool is_aliased_by(const at::Tensor& tensor) const;

  // Takes `output` out of the pool if it is a view of a pooled whole, since it leaves the window.
  void release(const at::Tensor& output);

  // Puts `wholes` in the slots until the matching `withdraw`. Nested pairs change nothing.
  void expose(std::vector<at::Tensor> wholes);
  void withdraw();
  // Carries this rank's rows back from private copies that were written to while exposed.
  void keep_writes(bool is_in_window);

 private:
  // Changes when a whole is written to or its `.data` is assigned.
  using Stamp = std::pair<std::int64_t, const c10::StorageImpl*>;

  static Stamp stamp_of(const at::Tensor& whole);
  std::vector<Weight*> sharded_weights();

  std::vector<Slot> slots_;
  std::vector<std::size_t> parameter_of_slot_;
  std::vector<std::shared_ptr<Parameter>> parameters_;
  std::vector<Weight> weights_;
  DeviceMesh mesh_;
  std::optional<at::ScalarType> compute_dtype_;
  const std::string& name_;
  bool is_pooled_;
  std::unique_ptr<Strategy> strategy_;
  bool is_current_ = false;  // The wholes' memory has the parameters' values.

  int exposures_ = 0;
  std::vector<at::Tensor> exposed_;
  std::vector<Stamp> exposed_stamps_;
  std::vector<at::Tensor> displaced_;  // What the slots held before.
};

}  // namespace shardwise::fsdp
