#pragma once

// Keeps one device's saved storages within a budget. A *step* is some forwards and then their
// backwards. While a step goes as the one before did, the offloader *replays* a plan made from that
// one's trace, and otherwise it *improvises*. Either only starts transfers early. It is the storage
// table that keeps the budget and the values, at every tick.

#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <vector>

#include "shardwise/offload/recorder.h"
#include "shardwise/offload/storage_table.h"
#include "shardwise/shm/owning_process.h"

namespace shardwise::offload {

class BudgetError : public std::invalid_argument {
 public:
  BudgetError(std::int64_t budget, std::int64_t smallest);

  std::int64_t smallest() const { return smallest_; }

 private:
  std::int64_t smallest_;
};

// All but `plans` count from the last `begin`.
struct Stats {
  std::int64_t peak_bytes = 0;
  std::int64_t saved_bytes = 0;  // What the peak would have been with nothing away.
  std::int64_t held_bytes = 0;
  Traffic traffic;
  std::int64_t plans = 0;
  bool has_improvised = false;
};

// Any thread may call it, but not with Python's lock, which freeing a storage may need.
class Offloader : public std::enable_shared_from_this<Offloader> {
 public:
  // One saving of a storage. The storage is kept, in memory or away, while it has a handle.
  class Handle {
   public:
    Handle(std::shared_ptr<Offloader> offloader, Entry& entry);
    Handle(Handle&&) noexcept = default;
    Handle& operator=(Handle&&) = delete;
    ~Handle();

    c10::Storage use() const { return offloader_->use(*entry_); }

   private:
    std::shared_ptr<Offloader> offloader_;
    Entry* entry_;
  };

  Offloader(std::int64_t budget, std::unique_ptr<Tier> tier);

  Handle save(const c10::Storage& storage, bool is_computed);

  void begin();
  // Takes in what has been let go since the last tick. Raises if the budget has been passed, which
  // is left until now because only the whole step shows what budget would do.
  void end();
  // Call this in place of `end` after a step that failed, and so says nothing of the budget.
  void abandon();

  Stats stats();
  std::vector<Sample> timeline();

 private:
  using Clock = std::chrono::steady_clock;
  // The lock is recursive, since freeing a storage may run finalizers that destroy handles.
  using Lock = std::unique_lock<std::recursive_mutex>;

  struct CachedPlan {
    std::vector<Event> events;
    plan::Trace trace;
    plan::Residency plan;
  };

  Lock lock();
  c10::Storage use(Entry& entry);
  void release(Entry& entry);

  bool is_between_steps();
  void begin_step();
  void enrol(Entry& entry);
  void collect();

  // Calls `serve` between what the plan does at this tick and what the budget demands.
  template <class Serve>
  void tick(Event::Kind kind, Entry& entry, Serve serve);
  void replay();
  void improvise(Event::Kind kind);

  std::int64_t budget_;
  shm::OwningProcess owner_;
  std::recursive_mutex mutex_;
  StorageTable storages_;
  Stats stats_;
  std::int64_t unchecked_peak_ = 0;
  std::optional<CachedPlan> cached_;

  struct Step {
    Recorder recorder;
    // The entries are listed by their number, and are null once freed.
    std::vector<Entry*> entries;
    bool is_replaying = false;
    std::size_t next_action = 0;
    bool is_tight = false;  // Not everything fits, here or in the step before.
    bool has_used = false;
    bool is_ending = false;
    double seconds = 0;
    Clock::time_point resumed = Clock::now();
  } step_;
};

}  // namespace shardwise::offload
