#include "shardwise/comm/rendezvous.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

namespace shardwise::comm {
namespace {

// The keys of one group in a store. A store can outlive a group and serve another of the same name,
// so each rendezvous has keys of its own.
class Rendezvous {
 public:
  Rendezvous(const c10::intrusive_ptr<c10d::Store>& store, const shm::Membership& members,
             const shm::StatusTable* world)
      : members_(members), world_(world) {
    const auto number = store->add("shardwise/meetings/" + std::to_string(members.rank), 1);
    store_ = c10::make_intrusive<c10d::PrefixStore>("shardwise/" + std::to_string(number), store);
  }

  const c10::intrusive_ptr<c10d::Store>& store() const { return store_; }

  void publish(const std::string& topic, const std::string& value) {
    store_->set(key(topic, members_.rank), value);
  }

  // This polls, since a store's own wait cannot be interrupted and does not say who is missing.
  std::vector<std::string> read(const std::string& topic, const std::vector<int>& authors) {
    std::vector<std::string> keys;
    keys.reserve(authors.size());
    for (const int author : authors) keys.push_back(key(topic, author));
    const auto start = shm::Clock::now();
    shm::Watchdog watchdog(members_.timeout);
    while (!store_->check(keys)) {
      const auto waited = shm::Clock::now() - start;
      if (world_ != nullptr && waited > shm::kWatchdogInterval) {
        look_in_world(watchdog, missing(topic, authors));
      } else if (waited > members_.timeout) {
        raise(Failure::of_ranks(missing(topic, authors), "did not join the group in time"));
      }
      shm::check_interrupt();
      std::this_thread::sleep_for(
          std::min<shm::Clock::duration>(waited / 4, shm::kWatchdogInterval));
    }
    std::vector<std::string> values;
    for (const auto& value : store_->multiGet(keys))
      values.emplace_back(value.begin(), value.end());
    return values;
  }

 private:
  static std::string key(const std::string& topic, int member) {
    return topic + "/" + std::to_string(member);
  }

  // Returns the authors that have not published yet, as ranks of the job.
  std::vector<int> missing(const std::string& topic, const std::vector<int>& authors) {
    std::vector<int> ranks;
    for (const int author : authors) {
      if (!store_->check({key(topic, author)})) ranks.push_back(members_.job_ranks[author]);
    }
    return ranks;
  }

  void look_in_world(shm::Watchdog& watchdog, const std::vector<int>& ranks) const {
    shm::AwaitedMembers awaited_members;
    for (const int rank : ranks) {
      const shm::Status status = world_->status(rank);
      // A rank that has given up on the world group may still join another.
      awaited_members.push_back(
          {rank, status.state == shm::MemberState::kFailed ? shm::Status{} : status});
    }
    if (awaited_members.empty()) return;
    if (const auto failure = watchdog.check(*world_, awaited_members, "new_group()"))
      raise(*failure);
  }

  c10::intrusive_ptr<c10d::Store> store_;
  const shm::Membership& members_;
  const shm::StatusTable* world_;
};

// Returns each member's host. Hosts are numbered in the order of their first members.
std::vector<int> find_hosts(Rendezvous& meeting, int size) {
  meeting.publish("host", shm::host_id());
  std::vector<int> everyone(size);
  std::iota(everyone.begin(), everyone.end(), 0);
  std::map<std::string, int> numbers;
  std::vector<int> hosts;
  for (const std::string& id : meeting.read("host", everyone)) {
    hosts.push_back(numbers.try_emplace(id, static_cast<int>(numbers.size())).first->second);
  }
  return hosts;
}

}  // namespace

std::shared_ptr<transport::Communicator> rendezvous(const c10::intrusive_ptr<c10d::Store>& store,
                                                    shm::Membership members,
                                                    const BackendFactory& factory,
                                                    const shm::StatusTable* world) {
  Rendezvous meeting(store, members, world);
  if (members.hosts.empty()) members.hosts = find_hosts(meeting, members.size());
  const std::vector<int> neighbours = members.neighbours();

  std::unique_ptr<transport::Network> network;
  if (members.host_count() > 1) {
    if (!factory) {
      raise({members.name_of(members.members_on(1).front()) + " is not on the host of " +
             members.name_of(0) + "; give the backend a factory for Gloo, to join the hosts"});
    }
    network =
        connect_hosts(factory, meeting.store(), members.rank, members.size(), members.timeout);
  }

  if (world != nullptr)
    members.ranks_on_host = static_cast<int>(world->members().neighbours().size());

  const auto share = [&](const std::string& invitation) {
    if (members.rank != neighbours.front()) return meeting.read("invitation", {neighbours[0]})[0];
    meeting.publish("invitation", invitation);
    return invitation;
  };
  return std::make_shared<transport::Communicator>(members, share, std::move(network));
}

}  // namespace shardwise::comm
