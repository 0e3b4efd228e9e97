#pragma once

// The status table is the shared memory that says of each member of a group whether it is still
// there, and what it did last. A member writes its own entry. That of a member on another host is
// written by its proxy.

#include <sys/types.h>

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "shardwise/shm/call.h"
#include "shardwise/shm/fixed_string.h"
#include "shardwise/shm/futex.h"
#include "shardwise/shm/local_sockets.h"
#include "shardwise/shm/owning_process.h"
#include "shardwise/shm/segment.h"

namespace shardwise::shm {

enum class MemberState : std::uint8_t {
  kJoining,
  kPresent,
  kDraining,  // Its teardown has begun, but it still comes to the collectives that it has queued.
  kLeaving,
  kLeft,
  kFailed,
  kDead,
};

// A Failure that can lie in shared memory or travel as bytes.
class StoredFailure {
 public:
  StoredFailure() = default;
  explicit StoredFailure(const Failure& failure);
  Failure load() const;

 private:
  Failure::Kind kind_{};
  int rank_count_ = 0;
  std::array<int, 64> ranks_{};
  FixedString<2048> message_;
};

struct Status {
  MemberState state = MemberState::kJoining;
  std::uint32_t teardowns = 0;  // This counts the teardowns that the member has begun.
  StoredFailure failure{};      // This says why, if the member has failed.

  Status for_collectives() const {
    return state == MemberState::kDraining ? Status{MemberState::kPresent, teardowns} : *this;
  }
};

// Any thread may call a status table.
class StatusTable {
 public:
  StatusTable(Membership members, const LocalSockets& sockets);
  StatusTable(const StatusTable&) = delete;
  StatusTable& operator=(const StatusTable&) = delete;

  const Membership& members() const { return members_; }
  int rank() const { return members_.rank; }

  // Finds out whether waits may spin, and whose memory this member can read. Call it once all
  // neighbours have come.
  void meet_neighbours();
  // With more ranks than cores, a spinning rank holds the core that the awaited one needs.
  bool may_spin() const { return may_spin_; }
  // Whether this member may read the private memory of `neighbour`.
  bool can_read(int neighbour) const { return is_readable_[neighbour]; }
  // Copies from the private memory of `neighbour`. Fails the group if it cannot.
  void read(int neighbour, const std::byte* address, Output to);
  // Fails the group if `neighbour` has given up, since what was read from it may have been freed.
  void confirm(int neighbour);

  // Raises if this member has failed or left.
  void check() const {
    if (is_out_.load(std::memory_order_relaxed) || !owner_.is_this_process()) raise(why_out());
  }
  std::optional<Failure> failure() const;
  // From now on `check` raises the first failure, and the others stop waiting for this member.
  void give_up(const Failure& failure);
  [[noreturn]] void fail(const Failure& failure);

  // A teardown begins, and then either is called off or ends.
  void begin_teardown();
  void begin_leaving();
  void stay();
  void leave();
  bool is_leaving() const { return is_leaving_.load(std::memory_order_relaxed); }
  // `listener` gets this member's status whenever it changes.
  void on_change(std::function<void(const Status&)> listener);

  Status status(int member) const;
  void relay(int member, const Status& status);

  void record_call(int member, const Header& header, std::string_view label);
  std::string last_call(int member) const;

  // Ring this to tell a neighbour that it has a message or a signal.
  futex::Doorbell& doorbell(int neighbour) const;

 private:
  struct Entry;

  Entry& entry(int member) const;
  void change(MemberState state);
  Failure why_out() const;
  bool is_alive(int neighbour) const;
  bool try_read(int neighbour, const std::byte* address, Output to) const;

  Membership members_;
  OwningProcess owner_;
  File file_;
  std::shared_ptr<Segment> segment_;
  std::uint64_t token_;
  bool may_spin_ = false;
  std::vector<bool> is_readable_;

  std::atomic<bool> is_out_ = false;
  std::atomic<bool> is_leaving_ = false;
  mutable std::mutex mutex_;  // Guards the rest.
  Status status_;
  std::optional<Failure> failure_;
  std::function<void(const Status&)> listener_;
};

}  // namespace shardwise::shm
