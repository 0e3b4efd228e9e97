#include "shardwise/comm/rendezvous.h"

#include <algorithm>
#include <atomic>
#include <string>
#include <vector>

namespace shardwise::comm {
namespace {

// The keys of one group in a store. A store can outlive a group and serve another of the same name,
// so each meeting has keys of its own.
class Meeting {
 public:
  Meeting(c10d::Store& store, const shm::Membership& members)
      : store_(store),
        members_(members),
        prefix_("shardwise/" + std::to_string(store.add(
                                   "shardwise/meetings/" + std::to_string(members.rank), 1))) {}

  void publish(const std::string& topic, const std::string& value) {
    store_.set(key(topic, members_.rank), std::vector<std::uint8_t>(value.begin(), value.end()));
  }

  std::string read(const std::string& topic, int member) {
    try {
      store_.wait({key(topic, member)}, members_.timeout);
      const std::vector<std::uint8_t> value = store_.get(key(topic, member));
      return {value.begin(), value.end()};
    } catch (const c10::DistStoreError& error) {
      raise(Failure::of_ranks(
          {members_.job_ranks[member]},
          std::string("did not join the group (") + error.what_without_backtrace() + ")"));
    }
  }

 private:
  std::string key(const std::string& topic, int member) const {
    return prefix_ + "/" + topic + "/" + std::to_string(member);
  }

  c10d::Store& store_;
  const shm::Membership& members_;
  std::string prefix_;
};

void check_one_host(Meeting& meeting, const shm::Membership& members) {
  meeting.publish("host", shm::host_id());
  const std::string first = meeting.read("host", 0);
  std::vector<int> elsewhere;
  for (int member = 1; member < members.size(); ++member) {
    if (meeting.read("host", member) != first) elsewhere.push_back(members.job_ranks[member]);
  }
  if (elsewhere.empty()) return;
  raise({"the shardwise backend needs all ranks of a group on one host, but the host of " +
         describe_ranks(elsewhere) + " is not that of " + describe_ranks({members.job_ranks[0]}) +
         "; use the gloo backend for this group"});
}

}  // namespace

std::unique_ptr<shm::Communicator> rendezvous(c10d::Store& store, shm::Membership members) {
  Meeting meeting(store, members);
  check_one_host(meeting, members);

  // A subgroup shares the cores with the rest of the world group, which was created before it.
  static std::atomic<int> largest_group{0};
  members.ranks_on_host = largest_group = std::max(largest_group.load(), members.size());

  return std::make_unique<shm::Communicator>(members, [&](const std::string& invitation) {
    if (members.rank == 0) meeting.publish("invitation", invitation);
    return meeting.read("invitation", 0);
  });
}

}  // namespace shardwise::comm
