#pragma once

#include <optional>
#include <string>
#include <thread>

#include "shardwise/comm/group.h"

namespace shardwise::comm {

// Says which members of `group` have died or given up, if any have. It does not communicate.
std::optional<Failure> loss_in(const Group& group);

// While this lives, the loss of another rank ends this process, with a message that names the rank.
// Nothing else can end a wait for an accelerator, which may also hold Python's lock.
class ExitOnFailure {
 public:
  // `group` must have the shardwise backend. The message begins with `prefix`.
  ExitOnFailure(Group group, std::string prefix);

 private:
  std::jthread thread_;
};

}  // namespace shardwise::comm
