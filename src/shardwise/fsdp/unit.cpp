#include "shardwise/fsdp/unit.h"

#include <algorithm>
#include <utility>

#include <c10/util/ScopeExit.h>

#include "shardwise/device/cpu_allocator.h"
#include "shardwise/dtensor/dtensor.h"

namespace shardwise::fsdp {

// One forward of an outermost unit, with all the units within it.
class Unit::Forward {
 public:
  explicit Forward(Unit& outermost) : outermost_(outermost) {
    outermost.collect(units_);
    std::vector<comm::Group> pools;
    for (const auto& unit : units_) {
      unit->reshard();
      unit->weights_.refresh();
      const comm::Group& group = shard_group(unit->mesh_);
      if (unit->weights_.is_pooled() && std::ranges::count(pools, group) == 0)
        pools.push_back(group);
    }
    for (const auto& unit : units_) unit->weights_.check_materialized();
    if (outermost.last_order_.empty()) {
      for (const auto& unit : units_) outermost.last_order_.push_back(unit.get());
    }
    window_.emplace(pools, "the forward of " + outermost.name());
    trace_ = std::make_shared<ForwardTrace>(units_, std::move(pools));
    for (const auto& unit : units_) unit->forward_ = this;
  }

  Forward(const Forward&) = delete;
  Forward& operator=(const Forward&) = delete;

  ~Forward() {
    for (const auto& unit : units_) {
      unit->end_scope();
      unit->weights_.cancel_prefetch();
      unit->forward_ = nullptr;
    }
  }

  ForwardTrace& trace() const { return *trace_; }

  // Prefetches the unit that came next last time.
  void note_visit(Unit& unit) {
    const std::vector<Unit*>& expected = outermost_.last_order_;
    const std::size_t position = order_.size();
    order_.push_back(&unit);
    if (position + 1 < expected.size() && expected[position] == &unit &&
        expected[position + 1]->forward_ == this) {
      expected[position + 1]->weights_.prefetch();
    }
  }

  void finish(std::span<const at::Tensor> outputs) {
    for (const auto& unit : units_) {
      for (const at::Tensor& output : outputs) unit->weights_.release(output);
    }
    outermost_.last_order_ = std::move(order_);
    window_.value().close();
  }

 private:
  Unit& outermost_;
  std::vector<std::shared_ptr<Unit>> units_;
  std::vector<Unit*> order_;
  std::optional<dtensor::Window> window_;
  std::shared_ptr<ForwardTrace> trace_;
};

Unit::Unit(std::string name, std::vector<Slot> slots, const DeviceMesh& mesh,
           const Options& options, std::vector<std::shared_ptr<Unit>> nested, int members)
    : reshard_after_forward(options.reshard_after_forward),
      name_(std::move(name)),
      mesh_(mesh),
      weights_(std::move(slots), mesh, options, name_),
      gradients_(weights_.parameters(), mesh, options.precision, name_),
      nested_(std::move(nested)),
      members_(members),
      teardown_([this] { release(); }, shard_group(mesh)) {
  if (mesh.device().is_cpu()) cache_cpu_memory();
}

Unit::~Unit() = default;

// Frees whatever could only serve another collective. The shards stay, for the user to read or
// save.
void Unit::release() {
  weights_.cancel_prefetch();
  weights_.reshard();
}

// Adds this unit and those within it to `units`, less any that are already part of a forward.
void Unit::collect(std::vector<std::shared_ptr<Unit>>& units) {
  if (forward_ != nullptr || std::ranges::count(units, shared_from_this()) > 0) return;
  units.push_back(shared_from_this());
  for (const auto& unit : nested_) unit->collect(units);
}

void Unit::enter() {
  if (depth_ == 0) {
    if (forward_ == nullptr) reshard();
    // The members of a unit may differ in whether autograd records them.
    if (scope_ && scope_->visit.has_value() != at::GradMode::is_enabled()) end_scope();
    // A unit that backward has opened is being recomputed, and has all it needs.
    if (!weights_.is_installed()) {
      if (forward_ == nullptr) own_forward_ = std::make_unique<Forward>(*this);
      auto undo = c10::make_scope_exit([&] { own_forward_.reset(); });
      begin_scope();
      undo.release();
    }
  }
  ++depth_;
}

void Unit::begin_scope() {
  std::vector<at::Tensor> full_weights = weights_.unshard();
  forward_->note_visit(*this);
  Scope& scope = scope_.emplace(Scope{.has_run = std::vector<bool>(members_)});
  if (at::GradMode::is_enabled()) {
    scope.visit = forward_->trace().record_entry(shared_from_this(), full_weights);
  } else {
    // Some ops choose their algorithm by this flag, and recomputation must repeat the choice.
    for (std::size_t i = 0; i < full_weights.size(); ++i) {
      full_weights[i].set_requires_grad(weights_.parameters()[i]->tensor().requires_grad());
    }
  }
  weights_.install(std::move(full_weights));
}

void Unit::leave(std::span<const at::Tensor> outputs, int member) {
  TORCH_CHECK(depth_ > 0, name_, " is left without having been entered");
  if (--depth_ > 0 || !scope_) return;

  Scope& scope = *scope_;
  scope.has_run.at(member) = true;
  if (scope.visit && forward_->trace().record_exit(*scope.visit, outputs))
    scope.awaits_backward = true;
  for (const at::Tensor& output : outputs) scope.has_leaked |= weights_.is_aliased_by(output);

  const bool is_over = std::ranges::count(scope.has_run, false) == 0;
  const auto cleanup = c10::make_scope_exit([&] {
    if (is_over) end_scope();
    own_forward_.reset();
  });
  if (own_forward_) own_forward_->finish(outputs);
  weights_.keep_writes(/*is_in_window=*/true);
}

at::Tensor Unit::run(const std::function<at::Tensor()>& forward) {
  enter();
  at::Tensor output;
  try {
    output = forward();
  } catch (...) {
    leave({});
    throw;
  }
  leave({&output, 1});
  return output;
}

void Unit::end_scope() {
  const std::optional<Scope> scope = std::exchange(scope_, std::nullopt);
  if (!scope) return;
  weights_.uninstall();
  if (!scope->has_leaked && (reshard_after_forward || !scope->awaits_backward)) weights_.reshard();
}

void Unit::unshard() {
  if (weights_.is_installed()) return;
  weights_.refresh();
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> full_weights;
  for (const auto& parameter : weights_.parameters()) {
    // The copy gets a version of its own, so that an optimizer's step does not pass for a write to
    // it.
    full_weights.push_back(parameter->gather().variable_data());
  }
  weights_.install(std::move(full_weights));
  is_unsharded_by_hand_ = true;
}

void Unit::reshard() {
  if (std::exchange(is_unsharded_by_hand_, false)) {
    const auto restore = c10::make_scope_exit([&] { weights_.uninstall(); });
    weights_.keep_writes(/*is_in_window=*/false);
  }
}

std::shared_ptr<Unit> fully_shard(std::string name,
                                  const std::vector<std::reference_wrapper<at::Tensor>>& weights,
                                  const DeviceMesh& mesh, const Options& options,
                                  std::vector<std::shared_ptr<Unit>> nested) {
  comm::NamedTensors values;
  for (std::size_t i = 0; const at::Tensor& weight : weights) {
    if (!is_dtensor(weight) && !weight.is_meta()) values[std::to_string(i)] = weight;
    ++i;
  }
  take_first_ranks_values(mesh, values);

  std::vector<Slot> slots;
  for (const auto place : weights) {
    const auto tied = std::ranges::find_if(
        slots, [&](const Slot& slot) { return slot.get().is_same(place.get()); });
    slots.push_back(
        {tied != slots.end() ? tied->parameter : std::make_shared<Parameter>(place, mesh),
         [place] { return place.get(); },
         [place](const at::Tensor& tensor) { place.get() = tensor; }});
  }
  return std::make_shared<Unit>(std::move(name), std::move(slots), mesh, options,
                                std::move(nested));
}

}  // namespace shardwise::fsdp
