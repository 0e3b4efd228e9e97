#include "shardwise/transport/point_to_point.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

namespace shardwise::transport {
namespace {

using Kind = Frame::Kind;

constexpr std::size_t kEagerBytes = 16 * shm::kKiB;

}  // namespace

struct PointToPoint::Transfer {
  shm::Header header;
  shm::Output bytes;  // A send only reads them.
  int peer;
  Completion done;
  std::optional<std::uint64_t> id{};  // A receive gets its request's.
  std::size_t received = 0;
  std::optional<shm::Watchdog> watchdog{};
  std::optional<Failure> failure{};
  std::atomic<bool> is_over = false;

  bool is_send() const { return header.kind == shm::CallKind::kSend; }

  bool wants(int from, const Frame& request) const {
    return !is_send() && !id && header.tag == request.header.tag &&
           (peer == from || peer == kAnyone);
  }
};

PointToPoint::PointToPoint(shm::StatusTable& status_table, const shm::LocalSockets& sockets,
                           RemotePeers* remote_peers)
    : status_table_(status_table),
      channels_(status_table, sockets, remote_peers),
      peers_(status_table.members().size()) {}

template <class Step>
void PointToPoint::advance(const Step& step) {
  shm::futex::Doorbell& doorbell = status_table_.doorbell(status_table_.rank());
  const auto listen_if_needed = [&] {
    const bool is_needed = !transfers_.empty() && waiters_ == 0;
    if (is_needed != std::exchange(is_listening_, is_needed))
      doorbell.sleepers += is_needed ? 1 : -1;
  };

  std::unique_lock lock(mutex_);
  try {
    step();
    listen_if_needed();  // This comes before looking, so that no later frame goes unheard.
    if (!status_table_.failure()) exchange_frames();
  } catch (const std::exception& error) {
    status_table_.give_up({error.what()});
  }
  if (const std::optional<Failure> failure = status_table_.failure()) {
    for (Peer& peer : peers_) {
      peer.outgoing.clear();
      peer.ending.clear();
    }
    while (!transfers_.empty()) end(Handle(transfers_.front()), failure);
  }
  listen_if_needed();
  const std::vector<Handle> ended = std::exchange(ended_, {});
  lock.unlock();

  if (!ended.empty()) doorbell.ring();  // Another thread may be waiting for one of them.
  for (const Handle& transfer : ended) {
    std::exchange(transfer->done, nullptr)(transfer->peer, transfer->failure);
  }
}

PointToPoint::Handle PointToPoint::begin(shm::CallKind kind, shm::Output bytes,
                                         kernels::DType dtype, int peer, int tag, Completion done) {
  status_table_.check();
  const shm::Header header{
      .kind = kind,
      .dtype = dtype,
      .root = peer == kAnyone ? shm::Header::kAnyRank : status_table_.members().job_ranks[peer],
      .count = bytes.size() / size_of(dtype),
      .tag = static_cast<std::uint64_t>(std::int64_t{tag})};
  status_table_.record_call(status_table_.rank(), header, {});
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

PointToPoint::Handle PointToPoint::send(shm::Input bytes, kernels::DType dtype, int to, int tag,
                                        Completion done) {
  status_table_.members().check_member(to, "the destination");
  const shm::Output unwritten(const_cast<std::byte*>(bytes.data()), bytes.size());
  Handle transfer = begin(shm::CallKind::kSend, unwritten, dtype, to, tag, std::move(done));
  advance([&] {
    transfers_.push_back(transfer);
    const Frame request{Kind::kRequestToSend, transfer->id.emplace(next_id_++), transfer->header,
                        bytes.data()};
    peers_[to].outgoing.push_back({request, bytes.size() <= kEagerBytes ? bytes : shm::Input{}});
  });
  return transfer;
}

PointToPoint::Handle PointToPoint::receive(shm::Output bytes, kernels::DType dtype, int from,
                                           int tag, Completion done) {
  if (from != kAnyone) status_table_.members().check_member(from, "the source");
  Handle transfer = begin(shm::CallKind::kReceive, bytes, dtype, from, tag, std::move(done));
  advance([&] {
    transfers_.push_back(transfer);
    const auto request = std::ranges::find_if(early_requests_, [&](const EarlyRequest& early) {
      return transfer->wants(early.from, early.frame);
    });
    if (request == early_requests_.end()) return;
    accept(transfer, request->from, request->frame, request->payload);
    early_requests_.erase(request);
  });
  return transfer;
}

void PointToPoint::exchange_frames() {
  for (const int member : open_) {
    Peer& peer = peers_[member];
    while (const auto delivery = peer.channel->peek()) {
      read(member, delivery->frame, delivery->payload);
      peer.channel->pop();
    }
    flush(peer);
  }
}

void PointToPoint::read(int from, const Frame& frame, shm::Input payload) {
  const auto found = std::ranges::find_if(transfers_, [&](const Handle& one) {
    if (frame.kind == Kind::kRequestToSend) return one->wants(from, frame);
    return one->peer == from && one->id == frame.id &&
           one->is_send() == (frame.kind != Kind::kData);
  });
  if (found == transfers_.end()) {
    early_requests_.push_back({from, frame, {payload.begin(), payload.end()}});
    return;
  }
  const Handle transfer = *found;  // NOLINT(performance-*): `end` erases the original
  switch (frame.kind) {
    case Kind::kRequestToSend:
      accept(transfer, from, frame, payload);
      break;
    case Kind::kClearToSend:
      peers_[from].outgoing.push_back({{Kind::kData, frame.id}, transfer->bytes});
      break;
    case Kind::kData:
      shm::copy(transfer->bytes.data() + transfer->received, payload);
      transfer->received += payload.size();
      if (transfer->received == transfer->bytes.size()) send_ack(transfer);
      break;
    case Kind::kAck:
      end(transfer);
      break;
  }
}

void PointToPoint::accept(const Handle& receive, int from, const Frame& request,
                          shm::Input payload) {
  if (request.header.dtype != receive->header.dtype ||
      request.header.count != receive->header.count) {
    const shm::Membership& members = status_table_.members();
    std::array calls{"\n  " + members.name_of(from) + ": " + describe(request.header),
                     "\n  " + members.name_of(members.rank) + ": " + describe(receive->header)};
    if (from > members.rank) std::swap(calls[0], calls[1]);
    status_table_.fail(
        {"the two ends of a message differ:" + calls[0] + calls[1] +
             "\nA tensor must have the dtype and size of the one that is sent to it.",
         Failure::Kind::kMismatch});
  }
  receive->peer = from;
  receive->id = request.id;
  if (payload.size() == receive->bytes.size()) {
    shm::copy(receive->bytes.data(), payload);
  } else if (status_table_.can_read(from)) {
    status_table_.read(from, request.address, receive->bytes);
    status_table_.confirm(from);
  } else {
    peers_[from].outgoing.push_back({{Kind::kClearToSend, request.id}});
    return;
  }
  send_ack(receive);
}

// A receive is not over before its ack is out, or this member might leave without sending it.
void PointToPoint::send_ack(const Handle& receive) {
  peers_[receive->peer].outgoing.push_back({{Kind::kAck, receive->id.value()}, {}, receive});
}

void PointToPoint::flush(Peer& peer) {
  while (!peer.outgoing.empty()) {
    Outgoing& next = peer.outgoing.front();
    const shm::Input payload = shm::piece(next.payload, 0, peer.channel->capacity());
    if (!peer.channel->write(next.frame, payload)) break;
    next.payload = next.payload.subspan(payload.size());
    if (!next.payload.empty()) continue;
    if (next.ends) peer.ending.push_back(next.ends);
    peer.outgoing.pop_front();
  }
  if (peer.ending.empty() || !peer.channel->is_flushed()) return;
  for (const Handle& receive : std::exchange(peer.ending, {})) end(receive);
}

void PointToPoint::end(const Handle& transfer, const std::optional<Failure>& failure) {
  transfers_.erase(std::ranges::find(transfers_, transfer));
  transfer->failure = failure;
  transfer->is_over = true;
  ended_.push_back(transfer);
}

void PointToPoint::watch(const Handle& transfer, shm::Duration timeout) {
  if (transfer->is_over) return;
  const std::scoped_lock lock(mutex_);
  if (transfer->watchdog) return;
  transfer->watchdog.emplace(
      timeout, transfer->peer == kAnyone ? shm::Watchdog::Need::kAny : shm::Watchdog::Need::kAll);
}

std::vector<int> PointToPoint::candidates(const Transfer& transfer) const {
  if (transfer.peer != kAnyone) return {transfer.peer};
  std::vector<int> others = open_;
  std::erase(others, status_table_.rank());
  std::ranges::sort(others);
  return others;
}

void PointToPoint::inspect() {
  if (transfers_.empty() || status_table_.failure()) return;
  std::vector<shm::Status> statuses(peers_.size());
  for (const int member : open_) statuses[member] = peers_[member].channel->status();
  exchange_frames();
  for (const Handle& transfer : transfers_) {
    std::optional<shm::Watchdog>& watchdog = transfer->watchdog;
    if (!watchdog) continue;
    shm::AwaitedMembers awaited_members;
    for (const int member : candidates(*transfer))
      awaited_members.push_back({member, statuses[member]});
    const auto failure =
        watchdog.value().check(status_table_, awaited_members, describe(transfer->header));
    if (failure) status_table_.fail(*failure);
  }
}

void PointToPoint::wait(const Handle& transfer, std::optional<shm::Duration> limit) {
  if (transfer->is_over) return;
  const auto start = shm::Clock::now();
  const auto is_over = [&] {
    if (!transfer->is_over) advance([] {});
    return transfer->is_over.load();
  };
  const auto look = [&] {
    advance([&] { inspect(); });
    if (transfer->is_over || !limit || shm::Clock::now() - start < *limit) return;
    const std::scoped_lock lock(mutex_);
    raise(
        timeout_failure(status_table_, candidates(*transfer), *limit, describe(transfer->header)));
  };

  advance([&] { ++waiters_; });
  try {
    wait_until(status_table_, is_over, look,
               std::min(limit.value_or(shm::kWatchdogInterval), shm::kWatchdogInterval));
  } catch (...) {
    advance([&] { --waiters_; });
    throw;
  }
  advance([&] { --waiters_; });
}

void PointToPoint::serve() {
  pthread_setname_np(pthread_self(), "shardwise-p2p");
  const shm::futex::Doorbell& doorbell = status_table_.doorbell(status_table_.rank());
  auto next_look = shm::Clock::now();
  for (bool is_last = false; !is_last;) {
    const std::uint32_t seen = doorbell.rings;
    is_last = status_table_.failure().has_value();
    const bool is_due = shm::Clock::now() >= next_look;
    if (is_due) next_look = shm::Clock::now() + shm::kWatchdogInterval;
    advance([&] {
      if (is_due) inspect();
    });
    if (!is_last) shm::futex::wait(doorbell.rings, seen, shm::kWatchdogInterval);
  }
}

void PointToPoint::close() {
  status_table_.leave();
  std::thread thread;
  advance([&] {
    // A completion that calls this leaves the joining to the destructor.
    if (thread_.get_id() != std::this_thread::get_id()) thread = std::move(thread_);
  });
  if (!thread.joinable()) return;
  shm::futex::Doorbell& doorbell = status_table_.doorbell(status_table_.rank());
  ++doorbell.rings;
  shm::futex::wake_all(doorbell.rings);
  thread.join();
}

}  // namespace shardwise::transport
