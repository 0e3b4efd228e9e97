#include "shardwise/shm/mailroom.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

namespace shardwise::shm {
namespace {

using Kind = Letter::Kind;

constexpr std::size_t kEnclosedBytes = 16 * kKiB;

}  // namespace

struct Mailroom::Transfer {
  Header header;
  Output bytes;  // A send only reads them.
  int peer;
  Completion done;
  std::optional<std::uint64_t> id{};  // A receive gets its offer's.
  std::size_t received = 0;
  std::optional<Watch> watch{};
  std::optional<Failure> failure{};
  std::atomic<bool> is_over = false;

  bool is_send() const { return header.kind == CallKind::kSend; }

  bool wants(int from, const Letter& offer) const {
    return !is_send() && !id && header.tag == offer.header.tag && (peer == from || peer == kAnyone);
  }
};

Mailroom::Mailroom(Roster& roster, const Links& links, Bridge* bridge)
    : roster_(roster), channels_(roster, links, bridge), peers_(roster.members().size()) {}

template <class Step>
void Mailroom::advance(const Step& step) {
  futex::Bell& bell = roster_.bell(roster_.rank());
  const auto listen_if_needed = [&] {
    const bool is_needed = !transfers_.empty() && waiters_ == 0;
    if (is_needed != std::exchange(is_listening_, is_needed)) bell.sleepers += is_needed ? 1 : -1;
  };

  std::unique_lock lock(mutex_);
  try {
    step();
    listen_if_needed();  // Before looking, so that no later letter goes unheard.
    if (!roster_.failure()) exchange_letters();
  } catch (const std::exception& error) {
    roster_.give_up({error.what()});
  }
  if (const std::optional<Failure> failure = roster_.failure()) {
    for (Peer& peer : peers_) {
      peer.outgoing.clear();
      peer.ending.clear();
    }
    while (!transfers_.empty()) end(Handle(transfers_.front()), failure);
  }
  listen_if_needed();
  const std::vector<Handle> ended = std::exchange(ended_, {});
  lock.unlock();

  if (!ended.empty()) bell.ring();  // Another thread may be waiting for one of them.
  for (const Handle& transfer : ended) {
    std::exchange(transfer->done, nullptr)(transfer->peer, transfer->failure);
  }
}

Mailroom::Handle Mailroom::begin(CallKind kind, Output bytes, kernels::DType dtype, int peer,
                                 int tag, Completion done) {
  roster_.check();
  const Header header{
      .kind = kind,
      .dtype = dtype,
      .root = peer == kAnyone ? Header::kAnyRank : roster_.members().job_ranks[peer],
      .count = bytes.size() / size_of(dtype),
      .tag = static_cast<std::uint64_t>(std::int64_t{tag})};
  roster_.record_call(roster_.rank(), header, {});
  auto transfer = std::make_shared<Transfer>(header, bytes, peer, std::move(done));

  const std::scoped_lock lock(mutex_);
  for (int member = 0; member < std::ssize(peers_); ++member) {
    if (peers_[member].channel || (peer != member && peer != kAnyone)) continue;
    peers_[member].channel = channels_.to(member);
    open_.push_back(member);
  }
  if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
  return transfer;
}

Mailroom::Handle Mailroom::send(Input bytes, kernels::DType dtype, int to, int tag,
                                Completion done) {
  roster_.members().check_member(to, "the destination");
  const Output unwritten(const_cast<std::byte*>(bytes.data()), bytes.size());
  Handle transfer = begin(CallKind::kSend, unwritten, dtype, to, tag, std::move(done));
  advance([&] {
    transfers_.push_back(transfer);
    const Letter offer{Kind::kOffer, transfer->id.emplace(next_id_++), transfer->header,
                       bytes.data()};
    peers_[to].outgoing.push_back({offer, bytes.size() <= kEnclosedBytes ? bytes : Input{}});
  });
  return transfer;
}

Mailroom::Handle Mailroom::receive(Output bytes, kernels::DType dtype, int from, int tag,
                                   Completion done) {
  if (from != kAnyone) roster_.members().check_member(from, "the source");
  Handle transfer = begin(CallKind::kReceive, bytes, dtype, from, tag, std::move(done));
  advance([&] {
    transfers_.push_back(transfer);
    const auto offer = std::ranges::find_if(
        offers_, [&](const Offer& early) { return transfer->wants(early.from, early.letter); });
    if (offer == offers_.end()) return;
    accept(transfer, offer->from, offer->letter, offer->enclosed);
    offers_.erase(offer);
  });
  return transfer;
}

void Mailroom::exchange_letters() {
  for (const int member : open_) {
    Peer& peer = peers_[member];
    while (const auto delivery = peer.channel->peek()) {
      read(member, delivery->letter, delivery->enclosed);
      peer.channel->pop();
    }
    flush(peer);
  }
}

void Mailroom::read(int from, const Letter& letter, Input enclosed) {
  const auto found = std::ranges::find_if(transfers_, [&](const Handle& one) {
    if (letter.kind == Kind::kOffer) return one->wants(from, letter);
    return one->peer == from && one->id == letter.id &&
           one->is_send() == (letter.kind != Kind::kPiece);
  });
  if (found == transfers_.end()) {
    offers_.push_back({from, letter, {enclosed.begin(), enclosed.end()}});
    return;
  }
  const Handle transfer = *found;  // NOLINT(performance-*): `end` erases the original
  switch (letter.kind) {
    case Kind::kOffer:
      accept(transfer, from, letter, enclosed);
      break;
    case Kind::kRequest:
      peers_[from].outgoing.push_back({{Kind::kPiece, letter.id}, transfer->bytes});
      break;
    case Kind::kPiece:
      copy(transfer->bytes.data() + transfer->received, enclosed);
      transfer->received += enclosed.size();
      if (transfer->received == transfer->bytes.size()) send_receipt(transfer);
      break;
    case Kind::kReceipt:
      end(transfer);
      break;
  }
}

void Mailroom::accept(const Handle& receive, int from, const Letter& offer, Input enclosed) {
  if (offer.header.dtype != receive->header.dtype || offer.header.count != receive->header.count) {
    const Membership& members = roster_.members();
    std::array calls{"\n  " + members.name_of(from) + ": " + describe(offer.header),
                     "\n  " + members.name_of(members.rank) + ": " + describe(receive->header)};
    if (from > members.rank) std::swap(calls[0], calls[1]);
    roster_.fail({"the two ends of a message differ:" + calls[0] + calls[1] +
                      "\nA tensor must have the dtype and size of the one that is sent to it.",
                  Failure::Kind::kMismatch});
  }
  receive->peer = from;
  receive->id = offer.id;
  if (enclosed.size() == receive->bytes.size()) {
    copy(receive->bytes.data(), enclosed);
  } else if (roster_.can_read(from)) {
    roster_.read(from, offer.address, receive->bytes);
    roster_.confirm(from);
  } else {
    peers_[from].outgoing.push_back({{Kind::kRequest, offer.id}});
    return;
  }
  send_receipt(receive);
}

// A receive is not over before its receipt is out, or this member might leave without sending it.
void Mailroom::send_receipt(const Handle& receive) {
  peers_[receive->peer].outgoing.push_back({{Kind::kReceipt, receive->id.value()}, {}, receive});
}

void Mailroom::flush(Peer& peer) {
  while (!peer.outgoing.empty()) {
    Outgoing& next = peer.outgoing.front();
    const Input enclosed = piece(next.enclosed, 0, peer.channel->capacity());
    if (!peer.channel->write(next.letter, enclosed)) break;
    next.enclosed = next.enclosed.subspan(enclosed.size());
    if (!next.enclosed.empty()) continue;
    if (next.ends) peer.ending.push_back(next.ends);
    peer.outgoing.pop_front();
  }
  if (peer.ending.empty() || !peer.channel->is_flushed()) return;
  for (const Handle& receive : std::exchange(peer.ending, {})) end(receive);
}

void Mailroom::end(const Handle& transfer, const std::optional<Failure>& failure) {
  transfers_.erase(std::ranges::find(transfers_, transfer));
  transfer->failure = failure;
  transfer->is_over = true;
  ended_.push_back(transfer);
}

void Mailroom::watch(const Handle& transfer, Duration timeout) {
  if (transfer->is_over) return;
  const std::scoped_lock lock(mutex_);
  if (transfer->watch) return;
  transfer->watch.emplace(timeout,
                          transfer->peer == kAnyone ? Watch::Need::kAny : Watch::Need::kAll);
}

std::vector<int> Mailroom::candidates(const Transfer& transfer) const {
  if (transfer.peer != kAnyone) return {transfer.peer};
  std::vector<int> others = open_;
  std::erase(others, roster_.rank());
  std::ranges::sort(others);
  return others;
}

void Mailroom::inspect() {
  if (transfers_.empty() || roster_.failure()) return;
  std::vector<Status> statuses(peers_.size());
  for (const int member : open_) statuses[member] = peers_[member].channel->status();
  exchange_letters();
  for (const Handle& transfer : transfers_) {
    std::optional<Watch>& watch = transfer->watch;
    if (!watch) continue;
    Absentees absentees;
    for (const int member : candidates(*transfer)) absentees.push_back({member, statuses[member]});
    const auto failure = watch.value().look(roster_, absentees, describe(transfer->header));
    if (failure) roster_.fail(*failure);
  }
}

void Mailroom::wait(const Handle& transfer, std::optional<Duration> limit) {
  if (transfer->is_over) return;
  const auto start = Clock::now();
  const auto is_over = [&] {
    if (!transfer->is_over) advance([] {});
    return transfer->is_over.load();
  };
  const auto look = [&] {
    advance([&] { inspect(); });
    if (transfer->is_over || !limit || Clock::now() - start < *limit) return;
    const std::scoped_lock lock(mutex_);
    raise(lateness(roster_, candidates(*transfer), *limit, describe(transfer->header)));
  };

  advance([&] { ++waiters_; });
  try {
    wait_until(roster_, is_over, look, std::min(limit.value_or(kWatchInterval), kWatchInterval));
  } catch (...) {
    advance([&] { --waiters_; });
    throw;
  }
  advance([&] { --waiters_; });
}

void Mailroom::serve() {
  pthread_setname_np(pthread_self(), "shardwise-mail");
  const futex::Bell& bell = roster_.bell(roster_.rank());
  auto next_look = Clock::now();
  for (bool is_last = false; !is_last;) {
    const std::uint32_t seen = bell.rings;
    is_last = roster_.failure().has_value();
    const bool is_due = Clock::now() >= next_look;
    if (is_due) next_look = Clock::now() + kWatchInterval;
    advance([&] {
      if (is_due) inspect();
    });
    if (!is_last) futex::wait(bell.rings, seen, kWatchInterval);
  }
}

void Mailroom::close() {
  roster_.leave();
  std::thread thread;
  advance([&] {
    // A completion that closes the mailroom leaves the joining to the destructor.
    if (thread_.get_id() != std::this_thread::get_id()) thread = std::move(thread_);
  });
  if (!thread.joinable()) return;
  futex::Bell& bell = roster_.bell(roster_.rank());
  ++bell.rings;
  futex::wake_all(bell.rings);
  thread.join();
}

}  // namespace shardwise::shm
