#include "shardwise/shm/board.h"

#include <fcntl.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <random>
#include <sstream>
#include <utility>

#include "shardwise/shm/futex.h"

namespace shardwise::shm {
namespace {

constexpr std::size_t kCacheLine = 64;
// Well above the time to wake an idle core. Otherwise a member that was woken is so late for the
// next round that the others fall asleep in turn, and so on for every round of a long call.
constexpr auto kSpinTime = std::chrono::microseconds(500);
// How often a sleeping member looks whether the others are still there.
constexpr auto kWatchInterval = std::chrono::milliseconds(50);

enum class Presence : std::uint8_t { kJoining, kPresent, kLeft, kFailed };

// A string in shared memory. Longer ones are cut.
template <std::size_t kCapacity>
class Text {
 public:
  void assign(const std::string& text) { letters_[text.copy(letters_.data(), kCapacity - 1)] = 0; }
  std::string str() const { return letters_.data(); }

 private:
  std::array<char, kCapacity> letters_;
};

// Unlike a pid, this is distinct across pid namespaces.
std::uint64_t process_token() {
  static const std::uint64_t kSalt = std::random_device()();
  return kSalt << 32U | static_cast<std::uint64_t>(getpid());
}

// Each member locks one byte of the board's file. The kernel drops the lock when the process dies,
// and a forked child does not inherit it, so a child cannot hide its parent's death.
flock lifeline_of(int member) {
  flock lifeline{};
  lifeline.l_type = F_WRLCK;
  lifeline.l_whence = SEEK_SET;
  lifeline.l_start = member;
  lifeline.l_len = 1;
  return lifeline;
}

File obtain_file(const Membership& members, const Links& links, std::size_t bytes) {
  if (members.rank != 0) return links.receive();
  File file = create_memory_file(bytes);
  links.send(file);
  return file;
}

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

// The file starts as zeros, which is the initial state of these two.
struct alignas(kCacheLine) Board::Post {
  std::atomic<std::uint32_t> round;
  Header header;
  alignas(kCacheLine) Text<3 * kCacheLine> label;  // Read only to word an error.
};

struct Board::Seat {
  std::array<Post, 2> posts;
  alignas(kCacheLine) std::atomic<std::uint32_t> sleepers;  // Members asleep on one of `posts`.
  alignas(kCacheLine) std::atomic<Presence> presence;
  std::uint64_t process;
  cpu_set_t cores;
  Text<512> failure;
  alignas(4096) std::array<std::array<std::byte, kOutboxBytes>, 2> outboxes;
};

Board::Board(Membership members, const Links& links)
    : members_(std::move(members)),
      file_(obtain_file(members_, links, bytes_for(members_.size()))),
      segment_(file_, bytes_for(members_.size())),
      owner_(getpid()) {
  flock lifeline = lifeline_of(members_.rank);
  checked(fcntl(file_.get(), F_SETLK, &lifeline), "lock the group's shared memory");
  Seat& mine = seat(members_.rank);
  mine.process = process_token();
  sched_getaffinity(0, sizeof mine.cores, &mine.cores);
  mine.presence = Presence::kPresent;
  round({}, {.label = "the start of the group"});

  cpu_set_t cores{};
  for (int member = 0; member < members_.size(); ++member) {
    CPU_OR(&cores, &cores, &seat(member).cores);
  }
  has_a_core_each_ = CPU_COUNT(&cores) >= std::max(members_.size(), members_.ranks_on_host);
}

Board::~Board() { leave(); }

void Board::leave() {
  if (getpid() != owner_) return;  // A forked child speaks for no member.
  Presence present = Presence::kPresent;
  seat(members_.rank).presence.compare_exchange_strong(present, Presence::kLeft);
}

std::size_t Board::bytes_for(int members) { return sizeof(Seat) * members; }

Board::Seat& Board::seat(int member) const {
  return reinterpret_cast<Seat*>(segment_.data())[member];
}

Board::Post& Board::post(int member) const { return seat(member).posts[round_ % 2]; }

std::byte* Board::outbox_of(int member, std::uint32_t round) const {
  if (failure_) raise(*failure_);  // A slower member may still be reading the last round.
  return seat(member).outboxes[round % 2].data();
}

bool Board::has_posted(int member) const { return post(member).round == round_; }

void Board::round(const Header& header, const CallOptions& options) {
  if (failure_) raise(*failure_);
  if (seat(members_.rank).presence == Presence::kLeft) {
    fail({"this process group has been destroyed; create a new one"});
  }
  ++round_;
  Post& mine = post(members_.rank);
  mine.header = header;
  mine.header.tag = options.label.empty() ? 0 : std::hash<std::string>()(options.label) | 1U;
  if (!options.label.empty()) mine.label.assign(options.label);
  mine.round = round_;
  if (seat(members_.rank).sleepers > 0) futex::wake_all(mine.round);

  bool agreed = true;
  for (int member = 0; member < members_.size(); ++member) {
    if (!has_posted(member) && !posts_soon(member)) await(member, options);
    agreed = agreed && post(member).header == mine.header;
  }
  if (!agreed) fail(mismatch());
}

bool Board::posts_soon(int member) const {
  // With more ranks than cores, a spinning rank holds the core that the awaited one needs.
  if (!has_a_core_each_) return false;
  const auto limit = Clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 16; ++i) {
      if (has_posted(member)) return true;
      relax();
    }
  } while (Clock::now() < limit);
  return false;
}

void Board::await(int member, const CallOptions& options) {
  const auto timeout = options.timeout.value_or(members_.timeout);
  const auto start = Clock::now();
  while (true) {
    ++seat(member).sleepers;
    const std::uint32_t seen = post(member).round;
    if (seen != round_) futex::wait(post(member).round, seen, kWatchInterval);
    --seat(member).sleepers;
    if (has_posted(member)) return;
    const auto waited = std::chrono::duration_cast<std::chrono::milliseconds>(Clock::now() - start);
    check_absentees(waited >= timeout ? std::optional(timeout) : std::nullopt);
  }
}

void Board::check_absentees(std::optional<std::chrono::milliseconds> expired_timeout) {
  if (seat(members_.rank).presence == Presence::kLeft) {
    fail({"the process group was aborted during " + describe_call(members_.rank)});
  }
  std::vector<int> gone;
  std::vector<int> late;
  std::ostringstream cause;
  for (int member = 0; member < members_.size(); ++member) {
    // In this order, since a member may post and then leave in good faith.
    const auto reason = why_gone(member);
    if (has_posted(member)) continue;
    const int job_rank = members_.job_ranks[member];
    if (reason) cause << (gone.empty() ? "" : "; ") << *reason;
    (reason ? gone : late).push_back(job_rank);
  }
  if (gone.empty()) {
    if (!expired_timeout || late.empty()) return;
    cause << "did not arrive within the timeout of "
          << std::chrono::duration<double>(*expired_timeout).count() << " s";
  }
  cause << ", while this rank waited in " << describe_call(members_.rank);
  fail(Failure::of_ranks(gone.empty() ? late : gone, cause.str()));
}

std::optional<std::string> Board::why_gone(int member) const {
  const Seat& other = seat(member);
  const Presence presence = other.presence;
  if (presence == Presence::kLeft) return "left the process group";
  if (presence == Presence::kFailed) return "gave up (" + other.failure.str() + ")";
  // A process cannot see its own locks, and threads die together anyway.
  if (presence == Presence::kJoining || other.process == process_token()) return std::nullopt;
  flock lifeline = lifeline_of(member);
  if (fcntl(file_.get(), F_GETLK, &lifeline) == 0 && lifeline.l_type == F_UNLCK) {
    return "exited or was killed";
  }
  return std::nullopt;
}

std::string Board::describe_call(int member) const {
  const Post& posted = post(member);
  return describe(posted.header, posted.header.tag == 0 ? "" : posted.label.str());
}

Failure Board::mismatch() const {
  std::string message = "the ranks made different collective calls:";
  std::vector<bool> listed(members_.size());
  for (int first = 0; first < members_.size(); ++first) {
    if (listed[first]) continue;
    std::vector<int> alike;
    for (int member = first; member < members_.size(); ++member) {
      if (post(member).header != post(first).header) continue;
      listed[member] = true;
      alike.push_back(members_.job_ranks[member]);
    }
    message += "\n  " + describe_ranks(alike) + ": " + describe_call(first);
  }
  message += "\nEvery rank of a group must make the same calls, of the same sizes, in one order.";
  return {message, Failure::Kind::kMismatch};
}

void Board::fail(Failure failure) {
  Seat& mine = seat(members_.rank);
  if (mine.presence == Presence::kPresent) {
    mine.failure.assign(failure.message);
    mine.presence = Presence::kFailed;
  }
  raise(failure_.emplace(std::move(failure)));
}

}  // namespace shardwise::shm
