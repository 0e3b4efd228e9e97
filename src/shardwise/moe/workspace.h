#pragma once

// The shared memory in which the layers of one group do their passes, one after another. It grows
// to the largest pass, and goes with the group.

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "shardwise/comm/group.h"
#include "shardwise/plan/task_graph.h"

namespace shardwise::moe {

class Workspace {
 public:
  // Returns the workspace of `group`, which must have shared memory.
  static std::shared_ptr<Workspace> of(const comm::Group& group);
  explicit Workspace(comm::Group group) : group_(std::move(group)) {}

  // For `buffers` and `run`, the ranks must have met since their last pass, and must pass the same
  // arguments.

  // Returns at least `bytes`, with anything in them. They last until the next call.
  std::byte* buffers(std::size_t bytes);
  // Runs this rank's tasks on torch's threads, of which each is a worker.
  void run(const tasks::Graph& graph, const std::string& name,
           const std::function<void(const tasks::Task&, int worker)>& execute);

 private:
  void reserve(std::shared_ptr<shm::Segment>& segment, std::size_t bytes) const;

  comm::Group group_;
  std::shared_ptr<shm::Segment> buffers_;
  std::shared_ptr<shm::Segment> scoreboard_;
  std::uint64_t passes_ = 0;
};

}  // namespace shardwise::moe
