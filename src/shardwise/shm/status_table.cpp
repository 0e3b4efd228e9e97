#include "shardwise/shm/status_table.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/uio.h>

#include <algorithm>
#include <cstdlib>
#include <random>
#include <utility>

#include "shardwise/shm/watchdog.h"

namespace shardwise::shm {
namespace {

// Unlike a pid, this is distinct across pid namespaces.
std::uint64_t process_token() {
  static const std::uint64_t kSalt = std::random_device()();
  return kSalt << 32U | static_cast<std::uint64_t>(getpid());
}

// Each member locks one byte of the status table's file. The kernel drops the lock when the process
// dies, and a forked child does not inherit it, so a child cannot hide its parent's death.
flock liveness_lock_of(int member) {
  flock liveness_lock{};
  liveness_lock.l_type = F_WRLCK;
  liveness_lock.l_whence = SEEK_SET;
  liveness_lock.l_start = member;
  liveness_lock.l_len = 1;
  return liveness_lock;
}

bool are_direct_reads_wanted() {
  const char* setting = std::getenv("SHARDWISE_DIRECT_READS");
  return setting == nullptr || std::string_view(setting) != "0";
}

// A value that may be read while it is written, where a mix of old and new words does no harm.
template <class T>
class RelaxedAtomic {
 public:
  void store(const T& value) {
    const auto words = read_as<std::array<std::uint64_t, kWords>>(bytes_of(value));
    for (std::size_t i = 0; i < kWords; ++i) words_[i].store(words[i], std::memory_order_relaxed);
  }

  T load() const {
    std::array<std::uint64_t, kWords> words{};
    for (std::size_t i = 0; i < kWords; ++i) words[i] = words_[i].load(std::memory_order_relaxed);
    return read_as<T>(bytes_of(words));
  }

 private:
  static constexpr std::size_t kWords = sizeof(T) / sizeof(std::uint64_t);
  std::array<std::atomic<std::uint64_t>, kWords> words_;
};

using Label = FixedString<128>;

}  // namespace

StoredFailure::StoredFailure(const Failure& failure)
    : kind_(failure.kind),
      rank_count_(static_cast<int>(std::min(failure.ranks.size(), sizeof ranks_ / sizeof(int)))) {
  std::copy_n(failure.ranks.begin(), rank_count_, ranks_.begin());
  message_.assign(failure.message);
}

Failure StoredFailure::load() const {
  return {message_.str(), kind_, {ranks_.begin(), ranks_.begin() + rank_count_}};
}

struct StatusTable::Entry {
  alignas(kCacheLine) futex::Doorbell doorbell;
  alignas(kCacheLine) RelaxedAtomic<Header> last_call;
  std::atomic<bool> has_label;
  RelaxedAtomic<Label> last_label;
  alignas(kCacheLine) std::atomic<MemberState> state;
  std::atomic<std::uint32_t> teardowns;
  // Each of the rest is written once, before `state` says that it may be read.
  pid_t pid;
  std::uint64_t token;
  const std::byte* token_address;
  cpu_set_t cores;
  StoredFailure failure;
};

StatusTable::StatusTable(Membership members, const LocalSockets& sockets)
    : members_(std::move(members)),
      file_(sockets.share_memory(sizeof(Entry) * members_.size())),
      segment_(Segment::map(file_)),
      token_(process_token()),
      is_readable_(members_.size()) {
  flock liveness_lock = liveness_lock_of(rank());
  checked(fcntl(file_.get(), F_SETLK, &liveness_lock), "lock the group's shared memory");
  Entry& mine = entry(rank());
  mine.pid = getpid();
  mine.token = token_;
  mine.token_address = bytes_of(token_).data();
  sched_getaffinity(0, sizeof mine.cores, &mine.cores);
  change(MemberState::kPresent);
}

StatusTable::Entry& StatusTable::entry(int member) const { return segment_->as<Entry>()[member]; }

futex::Doorbell& StatusTable::doorbell(int neighbour) const { return entry(neighbour).doorbell; }

void StatusTable::meet_neighbours() {
  const std::vector<int> neighbours = members_.neighbours();
  cpu_set_t cores{};
  for (const int neighbour : neighbours) {
    const Entry& other = entry(neighbour);
    CPU_OR(&cores, &cores, &other.cores);
    // The kernel may forbid it, and from another pid namespace the pid means another process.
    std::array<std::byte, sizeof token_> token{};
    is_readable_[neighbour] = are_direct_reads_wanted() &&
                              try_read(neighbour, other.token_address, token) &&
                              read_as<std::uint64_t>(token) == other.token;
  }
  may_spin_ =
      CPU_COUNT(&cores) >= std::max(static_cast<int>(neighbours.size()), members_.ranks_on_host);
}

bool StatusTable::try_read(int neighbour, const std::byte* address, Output to) const {
  while (!to.empty()) {
    const iovec local{.iov_base = to.data(), .iov_len = to.size()};
    const iovec remote{.iov_base = const_cast<std::byte*>(address), .iov_len = to.size()};
    const ssize_t copied = process_vm_readv(entry(neighbour).pid, &local, 1, &remote, 1, 0);
    if (copied <= 0) return false;
    address += copied;
    to = to.subspan(copied);
  }
  return true;
}

void StatusTable::read(int neighbour, const std::byte* address, Output to) {
  if (try_read(neighbour, address, to)) return;
  const int error = errno;
  confirm(neighbour);
  // A dying process loses its memory before its locks.
  if (error == ESRCH) fail(blame(*this, {{neighbour, {MemberState::kDead}}}).value());
  fail({members_.name_of(rank()) + " could not read the memory of " + members_.name_of(neighbour) +
        ": " + std::generic_category().message(error) + "; set SHARDWISE_DIRECT_READS=0"});
}

void StatusTable::confirm(int neighbour) {
  if (entry(neighbour).state < MemberState::kLeft) return;
  check();
  fail(blame(*this, {{neighbour, status(neighbour)}}).value());
}

std::optional<Failure> StatusTable::failure() const {
  return is_out_ ? std::optional(why_out()) : std::nullopt;
}

Failure StatusTable::why_out() const {
  if (!owner_.is_this_process()) {
    return {"a forked child cannot use the process group of its parent"};
  }
  const std::scoped_lock lock(mutex_);
  return failure_.value_or(Failure{"this process group has been destroyed; create a new one"});
}

void StatusTable::give_up(const Failure& failure) {
  const std::scoped_lock lock(mutex_);
  if (is_out_) return;
  failure_ = failure;
  status_.failure = StoredFailure(failure);
  change(MemberState::kFailed);
}

void StatusTable::fail(const Failure& failure) {
  give_up(failure);
  raise(why_out());
}

void StatusTable::begin_teardown() {
  const std::scoped_lock lock(mutex_);
  if (status_.state != MemberState::kPresent) return;
  ++status_.teardowns;
  change(MemberState::kDraining);
}

void StatusTable::begin_leaving() {
  const std::scoped_lock lock(mutex_);
  if (status_.state == MemberState::kDraining) change(MemberState::kLeaving);
}

void StatusTable::stay() {
  const std::scoped_lock lock(mutex_);
  if (status_.state == MemberState::kLeaving) change(MemberState::kPresent);
}

void StatusTable::leave() {
  const std::scoped_lock lock(mutex_);
  if (!is_out_) change(MemberState::kLeft);
}

void StatusTable::change(MemberState state) {
  status_.state = state;
  relay(rank(), status_);
  is_leaving_ = state == MemberState::kLeaving;
  is_out_ = state >= MemberState::kLeft;
  if (listener_) listener_(status_);
}

void StatusTable::on_change(std::function<void(const Status&)> listener) {
  const std::scoped_lock lock(mutex_);
  listener_ = std::move(listener);
}

void StatusTable::relay(int member, const Status& status) {
  Entry& kept = entry(member);
  if (kept.state >= MemberState::kLeft) return;
  if (status.state == MemberState::kFailed) kept.failure = status.failure;
  kept.teardowns = status.teardowns;
  kept.state = status.state;
}

Status StatusTable::status(int member) const {
  const Entry& other = entry(member);
  // Liveness is read before the state, since a member may leave in good faith and then exit.
  const bool is_dead =
      members_.is_neighbour(member) && other.state != MemberState::kJoining && !is_alive(member);
  Status status{other.state, other.teardowns};
  if (status.state == MemberState::kFailed) status.failure = other.failure;
  if (is_dead && status.state < MemberState::kLeft) status.state = MemberState::kDead;
  return status;
}

bool StatusTable::is_alive(int neighbour) const {
  // A process cannot see its own locks, and threads die together anyway.
  if (entry(neighbour).token == token_) return true;
  flock liveness_lock = liveness_lock_of(neighbour);
  return fcntl(file_.get(), F_GETLK, &liveness_lock) != 0 || liveness_lock.l_type != F_UNLCK;
}

void StatusTable::record_call(int member, const Header& header, std::string_view label) {
  Entry& kept = entry(member);
  kept.last_call.store(header);
  kept.has_label.store(!label.empty(), std::memory_order_relaxed);
  if (label.empty()) return;
  Label text;
  text.assign(label);
  kept.last_label.store(text);
}

std::string StatusTable::last_call(int member) const {
  const Entry& other = entry(member);
  return describe(other.last_call.load(), other.has_label ? other.last_label.load().str() : "");
}

}  // namespace shardwise::shm
