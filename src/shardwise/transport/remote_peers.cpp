#include "shardwise/transport/remote_peers.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace shardwise::transport {
namespace {

using Topic = Packet::Topic;

// Closing a connection may discard what is still on its way. A peer that is listening says goodbye
// as soon as it has it all; these bound the wait for one that is frozen, or has never listened.
constexpr auto kGoodbyeTime = std::chrono::seconds(20);
constexpr auto kHurriedGoodbyeTime = std::chrono::seconds(1);

std::vector<int> everyone(const shm::Membership& members) {
  std::vector<int> all(members.size());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

bool speaks_for(const shm::Membership& members, int member) {
  return members.proxy_of(member, members.host_of(members.rank)) == members.rank;
}

}  // namespace

RemotePeers::RemotePeers(shm::StatusTable& status_table, const shm::LocalSockets& sockets,
                         std::unique_ptr<Network> network)
    : status_table_(status_table),
      barrier_(status_table, sockets, everyone(status_table.members())),
      network_(std::move(network)),
      peers_(status_table.members().size()) {
  const shm::Membership& members = status_table.members();
  std::vector<int> proxies;
  for (int member = 0; member < members.size(); ++member) {
    if (members.is_neighbour(member)) continue;
    const bool is_proxy = members.proxy_of(members.rank, members.host_of(member)) == member;
    if (is_proxy) proxies.push_back(member);
    const std::scoped_lock lock(mutex_);
    if (is_proxy || speaks_for(members, member)) open(member);
  }
  barrier_.on_arrival = [this, proxies](const shm::Arrival& arrival) {
    const Packet packet(Topic::kArrival, shm::bytes_of(arrival));
    for (const int proxy : proxies) send(proxy, packet);
  };
  status_table.on_change([this](const shm::Status& status) { announce(status); });
}

RemotePeers::Peer& RemotePeers::open(int member) {
  Peer& peer = peers_[member];
  if (peer.connection || is_closed_) return peer;
  Connection::Listener listener{
      .on_received = [this, member](Packet packet) { deliver(member, std::move(packet)); },
      .on_sent = [this] { status_table_.doorbell(status_table_.rank()).ring(); },
      .on_lost = [this, member] { update(member, {shm::MemberState::kDead}); }};
  peer.connection = std::make_unique<Connection>(*network_, member, std::move(listener));
  peer.connection->send({Topic::kStatus, shm::bytes_of(own_status_)});
  return peer;
}

void RemotePeers::send(int member, Packet packet) {
  const std::scoped_lock lock(mutex_);
  if (!is_closed_) open(member).connection->send(std::move(packet));
}

std::optional<Packet> RemotePeers::take(int member, Topic topic) {
  const std::scoped_lock lock(mutex_);
  std::deque<Packet>& queue = topic == Topic::kData ? open(member).data : open(member).frames;
  if (queue.empty()) return std::nullopt;
  Packet packet = std::move(queue.front());
  queue.pop_front();
  return packet;
}

std::size_t RemotePeers::backlog(int member) {
  const std::scoped_lock lock(mutex_);
  return is_closed_ ? 0 : open(member).connection->backlog();
}

shm::Status RemotePeers::status(int member) {
  const std::scoped_lock lock(mutex_);
  return open(member).status;
}

void RemotePeers::deliver(int member, Packet packet) {
  const Topic topic = packet.topic();
  if (topic == Topic::kStatus) {
    update(member, shm::read_as<shm::Status>(packet.contents()));
  } else if (topic == Topic::kArrival) {
    const auto arrival = shm::read_as<shm::Arrival>(packet.contents());
    status_table_.record_call(member, arrival.header,
                              arrival.header.tag == 0 ? "" : arrival.label.str());
    barrier_.relay(member, arrival);
  } else {
    std::unique_lock lock(mutex_);
    Peer& peer = peers_[member];
    if (topic == Topic::kGoodbye) {
      peer.needs_no_more = true;
      changed_.notify_all();
      return;
    }
    (topic == Topic::kData ? peer.data : peer.frames).push_back(std::move(packet));
    lock.unlock();
    status_table_.doorbell(status_table_.rank()).ring();
  }
}

void RemotePeers::update(int member, const shm::Status& status) {
  const std::scoped_lock lock(mutex_);
  Peer& peer = peers_[member];
  peer.needs_no_more |= status.state == shm::MemberState::kDead;
  changed_.notify_all();
  if (is_closed_ || peer.status.state >= shm::MemberState::kLeft) return;
  peer.status = status;
  if (speaks_for(status_table_.members(), member)) status_table_.relay(member, status);
  if (status.state >= shm::MemberState::kLeft) peer.connection->send({Topic::kGoodbye, 0});
}

void RemotePeers::announce(const shm::Status& status) {
  const std::scoped_lock lock(mutex_);
  own_status_ = status;
  const Packet packet(Topic::kStatus, shm::bytes_of(status));
  for (const Peer& peer : peers_) {
    if (peer.connection) peer.connection->send(packet);
  }
}

void RemotePeers::close() {
  status_table_.leave();
  status_table_.on_change(nullptr);
  std::unique_lock lock(mutex_);
  if (is_closed_) return;
  const auto start = shm::Clock::now();
  for (const Peer& peer : peers_) {
    const bool is_hurried = own_status_.state == shm::MemberState::kFailed ||
                            peer.status.state == shm::MemberState::kJoining;
    changed_.wait_until(lock, start + (is_hurried ? kHurriedGoodbyeTime : kGoodbyeTime),
                        [&] { return !peer.connection || peer.needs_no_more; });
  }
  is_closed_ = true;
  std::vector<std::unique_ptr<Connection>> connections(peers_.size());
  for (std::size_t i = 0; i < connections.size(); ++i)
    connections[i] = std::move(peers_[i].connection);
  lock.unlock();
  network_->close();
  connections.clear();
  network_.reset();
}

}  // namespace shardwise::transport
