#include "shardwise/moe/workspace.h"

#include <map>
#include <mutex>

#include <ATen/Parallel.h>

#include "shardwise/comm/lifecycle.h"
#include "shardwise/moe/scheduler.h"

namespace shardwise::moe {

// Layers do not own the workspace: ranks collect their garbage at different times, and must all
// have the same.
std::shared_ptr<Workspace> Workspace::of(const comm::Group& group) {
  static std::mutex mutex;
  static auto& workspaces = *new std::map<const comm::Backend*, std::shared_ptr<Workspace>>;

  const std::scoped_lock lock(mutex);
  std::shared_ptr<Workspace>& workspace = workspaces[group.backend()];
  if (!workspace) {
    workspace = std::make_shared<Workspace>(group);
    const auto release = [key = group.backend()] {
      std::shared_ptr<Workspace> last;  // It may end its group, which must not find the lock taken.
      const std::scoped_lock releasing(mutex);
      last = std::move(workspaces.extract(key).mapped());
    };
    lifecycle::on_teardown(release, &group);
  }
  return workspace;
}

std::byte* Workspace::buffers(std::size_t bytes) {
  reserve(buffers_, bytes);
  return buffers_->data();
}

void Workspace::run(const tasks::Graph& graph, const std::string& name,
                    const std::function<void(const tasks::Task&, int)>& execute) {
  reserve(scoreboard_, Scoreboard::bytes_for(graph, group_.size()));
  const comm::Backend& backend = *group_.backend();
  Scheduler scheduler(graph, {{scoreboard_->data(), scoreboard_->size()}, group_.size()},
                      backend.communicator().status_table(), {++passes_, name, backend.timeout()});
  // Within this region, ATen runs each product on the thread that calls it.
  at::parallel_for(0, at::get_num_threads(), 1, [&](std::int64_t first, std::int64_t /*last*/) {
    const auto worker = static_cast<int>(first);
    scheduler.work(worker, [&](const tasks::Task& task) { execute(task, worker); });
  });
  scheduler.finish();
}

// This leaves room to spare, since the routing changes from step to step.
void Workspace::reserve(std::shared_ptr<shm::Segment>& segment, std::size_t bytes) const {
  if (segment && segment->size() >= bytes) return;
  segment.reset();
  segment = group_.allocate(shm::round_up(bytes + (bytes / 4) + 1, shm::kPage));
}

}  // namespace shardwise::moe
