#pragma once

// The storages that autograd has saved on one device: where each is, and how much of the budget
// they take. It moves them when it is told to. Not thread-safe.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include "shardwise/offload/tier.h"

namespace shardwise::offload {

struct Entry {
  enum class State : std::uint8_t {
    kHeld,     // Something else has held it since it was saved, so saving it costs nothing yet.
    kIdle,     // Only the storage table holds it.
    kLeaving,  // Idle, and being written.
    kAway,
    kFetched,  // Idle, and being read or back already. It still has its copy.
    kInUse,    // It was idle, and autograd has it now.
  };
  // The lower an entry's urgency, the later it will be used, since backward reverses the order of
  // forward.
  using Urgency = std::pair<bool, std::uint64_t>;

  Urgency urgency() const { return {uses_to_come > 0, last_save}; }
  bool is_idle() const {
    return state == State::kIdle || state == State::kLeaving || state == State::kFetched;
  }

  State state = State::kHeld;
  std::int64_t bytes = 0;
  c10::Storage storage;  // The storage is null while its bytes are away.
  std::unique_ptr<Copy> copy;
  // A result of the forward, which its holder is likely to let go of, and no input or buffer.
  bool is_computed = false;
  std::optional<c10::Stream> stream;  // It was last saved or used on this stream.

  int handles = 0;
  int uses_to_come = 0;
  std::uint64_t first_save = 0;
  std::uint64_t last_save = 0;
  std::size_t number = 0;  // This is its number in the trace of the current step.
};

struct Traffic {
  std::int64_t written = 0;
  std::int64_t read = 0;
  double stall_seconds = 0;
};

class StorageTable {
 public:
  StorageTable(std::int64_t budget, std::unique_ptr<Tier> tier);

  // Each `acquire` needs a `release`, and the last of those removes the entry.
  Entry& acquire(const c10::Storage& storage, bool is_computed);
  void release(Entry& entry);
  // Returns the storage for autograd to use, and fetches it if need be, making what room it can.
  c10::Storage check_out(Entry& entry);
  // Holders let go without notice. This finds the entries that have become idle.
  void collect(const std::function<void(const Entry&)>& on_idle);

  // These do nothing where the entry's state, or for a fetch the room, does not allow them.
  void start_writing(Entry& entry);
  void drop(Entry& entry);
  void start_fetching(Entry& entry);

  // Drops those whose writes have ended. It does not wait.
  void drop_written();
  // Drops the least urgent until `bytes` more fit, or until none is idle.
  void make_room(std::int64_t bytes);
  // Starts writing the least urgent, until `bytes` more would fit with no wait.
  void write_ahead(std::int64_t bytes);
  // Starts fetching the most urgent, for as long as `bytes` more still fit.
  void fetch_ahead(std::int64_t bytes);

  // The entries are listed oldest first.
  std::map<std::uint64_t, Entry>& entries() { return entries_; }
  std::int64_t resident() const { return resident_; }
  std::int64_t away() const { return away_; }
  std::int64_t held() const { return held_; }
  // These bytes are kept free for the computed entries that are held, but never so many that
  // nothing can overlap.
  std::int64_t reserved() const { return std::min(held_, budget_ - (budget_ / 4)); }
  plan::Bandwidth bandwidth() const { return tier_->bandwidth(); }

  Traffic traffic;

 private:
  using Queue = std::map<Entry::Urgency, Entry*>;

  // Entries that something else has a reference to.
  struct SharedEntries {
    // Of a great many entries, this looks at the newest and at some others in turn, and at all only
    // if one of those others has been let go. So a tick takes constant time, on average.
    std::vector<Entry*> find_let_go();

    std::map<std::uint64_t, Entry*> entries;  // By first save.
    std::uint64_t next_in_turn = 0;
  };

  std::int64_t room() const { return budget_ - reserved() - resident_; }
  // Every change to an entry goes through this, which keeps the sums and queues true.
  template <class Change>
  void update(Entry& entry, Change change);
  void count(Entry& entry, int sign);
  void touch(Entry& entry, int uses_to_come);
  void fetch(Entry& entry);
  void wait(Entry& entry);
  void free_memory(Entry& entry);

  std::int64_t budget_;
  std::unique_ptr<Tier> tier_;
  std::map<std::uint64_t, Entry> entries_;  // By first save.
  std::uint64_t saves_ = 0;
  std::unordered_map<const c10::StorageImpl*, Entry*> in_memory_;

  SharedEntries held_entries_;
  SharedEntries used_entries_;
  Queue idle_;
  Queue unwritten_;  // These are the idle entries that have no copy.
  Queue leaving_;
  Queue absent_;
  std::int64_t resident_ = 0;   // These are the bytes of the entries that are idle or in use.
  std::int64_t droppable_ = 0;  // These are the bytes of the idle entries that have a copy.
  std::int64_t away_ = 0;
  std::int64_t held_ = 0;  // This counts only the held entries that are computed.
};

}  // namespace shardwise::offload
