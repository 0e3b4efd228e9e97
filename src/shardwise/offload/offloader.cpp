#include "shardwise/offload/offloader.h"

#include <algorithm>
#include <string>
#include <utility>

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include "shardwise/shm/bytes.h"
#include "shardwise/shm/errors.h"

namespace shardwise::offload {
namespace {

// Forwards that never get a backward must not add to one trace for ever.
constexpr std::int64_t kMostTicksWithoutUse = 1U << 16U;

std::string exactly(std::int64_t bytes) {
  const std::string number = std::to_string(bytes) + " bytes";
  return bytes < 1024 ? number : number + " (" + shm::describe_bytes(bytes) + ")";
}

}  // namespace

BudgetError::BudgetError(std::int64_t budget, std::int64_t smallest)
    : std::invalid_argument("the smallest activation budget that can be met is " +
                            exactly(smallest) +
                            ", since a backward has used that much at once, but it is " +
                            exactly(budget) + "; raise it, or use a smaller batch"),
      smallest_(smallest) {}

Offloader::Handle::Handle(std::shared_ptr<Offloader> offloader, Entry& entry)
    : offloader_(std::move(offloader)), entry_(&entry) {}

Offloader::Handle::~Handle() {
  if (offloader_) offloader_->release(*entry_);
}

Offloader::Offloader(std::int64_t budget, std::unique_ptr<Tier> tier)
    : budget_(budget), storages_(budget, std::move(tier)) {}

Offloader::Lock Offloader::lock() {
  if (!owner_.is_this_process()) {
    raise({"an offload session cannot be used after a fork; make a new one in this process"});
  }
  return Lock(mutex_);
}

Offloader::Handle Offloader::save(const c10::Storage& storage, bool is_computed) {
  const Lock guard = lock();
  if (is_between_steps()) begin_step();
  collect();
  Entry& entry = storages_.acquire(storage, is_computed);
  if (entry.handles == 1) enrol(entry);
  Handle handle(shared_from_this(), entry);
  tick(Event::Kind::kSave, entry, [] {});
  return handle;
}

c10::Storage Offloader::use(Entry& entry) {
  const Lock guard = lock();
  collect();
  step_.has_used = true;
  c10::Storage storage;
  tick(Event::Kind::kUse, entry, [&] { storage = storages_.check_out(entry); });
  return storage;
}

void Offloader::release(Entry& entry) {
  if (!owner_.is_this_process()) return;
  const Lock guard(mutex_);
  if (entry.handles == 1) {
    step_.recorder.note_freed(entry.number);
    step_.entries[entry.number] = nullptr;
    step_.is_ending |= step_.has_used;
  }
  storages_.release(entry);
}

template <class Serve>
void Offloader::tick(Event::Kind kind, Entry& entry, Serve serve) {
  Recorder& recorder = step_.recorder;
  step_.seconds += std::chrono::duration<double>(Clock::now() - step_.resumed).count();
  const auto resume = c10::make_scope_exit([&] { step_.resumed = Clock::now(); });

  const Event event{kind, entry.number, entry.bytes};
  step_.is_replaying = step_.is_replaying && recorder.now() < std::ssize(cached_.value().events) &&
                       cached_.value().events[recorder.now()] == event;
  if (step_.is_replaying) replay();
  serve();
  storages_.drop_written();
  storages_.make_room(0);
  if (!step_.is_replaying) improvise(kind);

  if (entry.state == Entry::State::kInUse) recorder.note_in_use(entry.number);
  const std::int64_t resident = storages_.resident();
  recorder.tick(event, {step_.seconds, resident, storages_.away(), storages_.reserved()});
  unchecked_peak_ = std::max(unchecked_peak_, resident);
  stats_.has_improvised |= !step_.is_replaying;
  stats_.peak_bytes = std::max(stats_.peak_bytes, resident);
  stats_.saved_bytes = std::max(stats_.saved_bytes, resident + storages_.away());
  stats_.held_bytes = std::max(stats_.held_bytes, storages_.held());
}

void Offloader::replay() {
  const std::vector<plan::Action>& actions = cached_.value().plan.actions;
  while (step_.next_action < actions.size() &&
         actions[step_.next_action].tick <= step_.recorder.now()) {
    const auto [tick, kind, number] = actions[step_.next_action++];
    Entry* entry = number < step_.entries.size() ? step_.entries[number] : nullptr;
    if (entry == nullptr) continue;
    if (kind == plan::Action::Kind::kWrite) storages_.start_writing(*entry);
    if (kind == plan::Action::Kind::kDrop) storages_.drop(*entry);
    if (kind == plan::Action::Kind::kFetch) storages_.start_fetching(*entry);
  }
}

// With no trace to go by, a quarter of the budget is kept ready for whatever comes next.
void Offloader::improvise(Event::Kind kind) {
  step_.is_tight |= storages_.away() > 0;
  if (!step_.is_tight) return;
  storages_.write_ahead(budget_ / 4);
  if (kind == Event::Kind::kUse) storages_.fetch_ahead(budget_ / 4);
}

bool Offloader::is_between_steps() {
  const bool is_in_backward = torch::autograd::get_current_graph_task_id() != -1;
  return (step_.is_ending && !is_in_backward) ||
         (storages_.entries().empty() && step_.recorder.now() > kMostTicksWithoutUse);
}

void Offloader::begin_step() {
  plan::Trace trace = step_.recorder.trace();
  const std::vector<Event>& events = step_.recorder.events();
  const bool is_as_planned = cached_ && cached_->events == events &&
                             cached_->trace.storages == trace.storages &&
                             cached_->trace.reserved == trace.reserved;
  if (!is_as_planned && !events.empty()) {
    plan::Residency plan = plan::plan_residency(trace, budget_, storages_.bandwidth());
    cached_ = CachedPlan{events, std::move(trace), std::move(plan)};
    ++stats_.plans;
  }

  step_ = Step();
  step_.is_replaying = cached_.has_value();
  step_.is_tight = cached_ && !cached_->plan.actions.empty();
  // What earlier steps have left, such as a retained graph, is part of this one.
  for (auto& [first_save, entry] : storages_.entries()) {
    enrol(entry);
    if (entry.state != Entry::State::kHeld) step_.recorder.note_idle(entry.number, entry.bytes);
    if (entry.state == Entry::State::kInUse) step_.recorder.note_in_use(entry.number);
  }
}

void Offloader::enrol(Entry& entry) {
  entry.number = step_.recorder.add();
  step_.entries.push_back(&entry);
}

void Offloader::collect() {
  storages_.collect(
      [&](const Entry& entry) { step_.recorder.note_idle(entry.number, entry.bytes); });
}

void Offloader::begin() {
  const Lock guard = lock();
  step_.is_ending |= step_.has_used || storages_.entries().empty();
  stats_ = {.plans = stats_.plans};
  storages_.traffic = {};
}

void Offloader::end() {
  const Lock guard = lock();
  collect();
  storages_.make_room(0);
  // The storage table passes the budget only with every idle storage away, so no less would have
  // done.
  const std::int64_t peak = std::exchange(unchecked_peak_, 0);
  if (peak > budget_) throw BudgetError(budget_, peak);
}

void Offloader::abandon() {
  const Lock guard = lock();
  unchecked_peak_ = 0;
  step_.is_ending = true;
}

Stats Offloader::stats() {
  const Lock guard = lock();
  stats_.traffic = storages_.traffic;
  return stats_;
}

std::vector<Sample> Offloader::timeline() {
  const Lock guard = lock();
  return step_.recorder.samples();
}

}  // namespace shardwise::offload
