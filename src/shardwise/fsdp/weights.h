#pragma once

#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shardwise/fsdp/options.h"
#include "shardwise/fsdp/strategy.h"

namespace shardwise::fsdp {

// The parameters of one unit, and the switching of its slots between parameters and full weights.
class Weights {
 public:
  // Puts the parameters in their slots. `name` must outlive this.
  Weights(std::vector<Slot> slots, const DeviceMesh& mesh, const Options& options,
          const std::string& name);

  const std::vector<std::shared_ptr<Parameter>>& parameters() const { return parameters_; }
  bool is_pooled() const { return is_pooled_; }
  bool is_installed() const { return install_count_ > 0; }
  bool any_requires_grad() const;

  // Catches up with whatever was done to the parameters and slots, and forgets full weights made
  // before. Collective if shapes or dtypes have changed. Parameters on the meta device are left for
  // later.
  void refresh();
  void check_materialized() const;

  void prefetch();
  void cancel_prefetch() { strategy_->cancel(); }

  // Returns a new full weight for each parameter, with no history. Collective unless their memory
  // is current.
  std::vector<at::Tensor> unshard();
  // Frees the private copies, unless the full weights are in the slots.
  void reshard();
  // Whether `tensor` is a full weight or a view of one.
  bool is_aliased_by(const at::Tensor& tensor) const;

  // Takes `output` out of the pool if it is a view of a pooled full weight, since it leaves the
  // window.
  void release(const at::Tensor& output);

  // Puts `full_weights` in the slots until the matching `uninstall`. Nested pairs change nothing.
  void install(std::vector<at::Tensor> full_weights);
  void uninstall();
  // Carries this rank's rows back from private copies that were written to while installed.
  void keep_writes(bool is_in_window);

 private:
  // A stamp changes when a full weight is written to or its `.data` is assigned.
  using Stamp = std::pair<std::int64_t, const c10::StorageImpl*>;

  static Stamp stamp_of(const at::Tensor& full_weight);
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
  bool is_current_ = false;  // The full weights' memory has the parameters' values.

  int install_count_ = 0;
  std::vector<at::Tensor> installed_;
  std::vector<Stamp> installed_stamps_;
  std::vector<at::Tensor> displaced_;  // What the slots held before.
};

}  // namespace shardwise::fsdp
