#include "shardwise/shm/bridge.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace shardwise::shm {
namespace {

using Topic = Parcel::Topic;

// Closing a connection may discard what is still on its way. A peer that is listening says farewell
// as soon as it has it all; these bound the wait for one that is frozen, or has never listened.
constexpr auto kFarewellTime = std::chrono::seconds(20);
constexpr auto kHurriedFarewellTime = std::chrono::seconds(1);

std::vector<int> everyone(const Membership& members) {
  std::vector<int> all(members.size());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

bool speaks_for(const Membership& members, int member) {
  return members.proxy_of(member, members.host_of(members.rank)) == members.rank;
}

}  // namespace

Bridge::Bridge(Roster& roster, const Links& links, std::unique_ptr<Network> network)
    : roster_(roster),
      board_(roster, links, everyone(roster.members())),
      network_(std::move(network)),
      peers_(roster.members().size()) {
  const Membership& members = roster.members();
  std::vector<int> proxies;
  for (int member = 0; member < members.size(); ++member) {
    if (members.is_neighbour(member)) continue;
    const bool is_proxy = members.proxy_of(members.rank, members.host_of(member)) == member;
    if (is_proxy) proxies.push_back(member);
    const std::scoped_lock lock(mutex_);
    if (is_proxy || speaks_for(members, member)) open(member);
  }
  board_.on_post = [this, proxies](const Post& post) {
    const Parcel parcel(Topic::kPost, bytes_of(post));
    for (const int proxy : proxies) send(proxy, parcel);
  };
  roster.on_change([this](const Status& status) { announce(status); });
}

Bridge::Peer& Bridge::open(int member) {
  Peer& peer = peers_[member];
  if (peer.wire || is_closed_) return peer;
  Wire::Listener listener{
      .on_received = [this, member](Parcel parcel) { deliver(member, std::move(parcel)); },
      .on_sent = [this] { roster_.bell(roster_.rank()).ring(); },
      .on_lost = [this, member] { update(member, {Presence::kDead}); }};
  peer.wire = std::make_unique<Wire>(*network_, member, std::move(listener));
  peer.wire->send({Topic::kStatus, bytes_of(own_status_)});
  return peer;
}

void Bridge::send(int member, Parcel parcel) {
  const std::scoped_lock lock(mutex_);
  if (!is_closed_) open(member).wire->send(std::move(parcel));
}

std::optional<Parcel> Bridge::take(int member, Topic topic) {
  const std::scoped_lock lock(mutex_);
  std::deque<Parcel>& queue = topic == Topic::kData ? open(member).data : open(member).letters;
  if (queue.empty()) return std::nullopt;
  Parcel parcel = std::move(queue.front());
  queue.pop_front();
  return parcel;
}

std::size_t Bridge::backlog(int member) {
  const std::scoped_lock lock(mutex_);
  return is_closed_ ? 0 : open(member).wire->backlog();
}

Status Bridge::status(int member) {
  const std::scoped_lock lock(mutex_);
  return open(member).status;
}

void Bridge::deliver(int member, Parcel parcel) {
  const Topic topic = parcel.topic();
  if (topic == Topic::kStatus) {
    update(member, read_as<Status>(parcel.contents()));
  } else if (topic == Topic::kPost) {
    const auto post = read_as<Post>(parcel.contents());
    roster_.record_call(member, post.header, post.header.tag == 0 ? "" : post.label.str());
    board_.relay(member, post);
  } else {
    std::unique_lock lock(mutex_);
    Peer& peer = peers_[member];
    if (topic == Topic::kFarewell) {
      peer.needs_no_more = true;
      changed_.notify_all();
      return;
    }
    (topic == Topic::kData ? peer.data : peer.letters).push_back(std::move(parcel));
    lock.unlock();
    roster_.bell(roster_.rank()).ring();
  }
}

void Bridge::update(int member, const Status& status) {
  const std::scoped_lock lock(mutex_);
  Peer& peer = peers_[member];
  peer.needs_no_more |= status.presence == Presence::kDead;
  changed_.notify_all();
  if (is_closed_ || peer.status.presence >= Presence::kLeft) return;
  peer.status = status;
  if (speaks_for(roster_.members(), member)) roster_.relay(member, status);
  if (status.presence >= Presence::kLeft) peer.wire->send({Topic::kFarewell, 0});
}

void Bridge::announce(const Status& status) {
  const std::scoped_lock lock(mutex_);
  own_status_ = status;
  const Parcel parcel(Topic::kStatus, bytes_of(status));
  for (const Peer& peer : peers_) {
    if (peer.wire) peer.wire->send(parcel);
  }
}

void Bridge::close() {
  roster_.leave();
  roster_.on_change(nullptr);
  std::unique_lock lock(mutex_);
  if (is_closed_) return;
  const auto start = Clock::now();
  for (const Peer& peer : peers_) {
    const bool is_hurried =
        own_status_.presence == Presence::kFailed || peer.status.presence == Presence::kJoining;
    changed_.wait_until(lock, start + (is_hurried ? kHurriedFarewellTime : kFarewellTime),
                        [&] { return !peer.wire || peer.needs_no_more; });
  }
  is_closed_ = true;
  std::vector<std::unique_ptr<Wire>> wires(peers_.size());
  for (std::size_t i = 0; i < wires.size(); ++i) wires[i] = std::move(peers_[i].wire);
  lock.unlock();
  network_->close();
  wires.clear();
  network_.reset();
}

}  // namespace shardwise::shm
