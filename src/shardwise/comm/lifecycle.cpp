#include "shardwise/comm/lifecycle.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

namespace shardwise::lifecycle {
namespace {

// What stands for a group: its shardwise backend if it has one, since that is all a backend knows.
using Key = const void*;

Key key_of(const comm::Group& group) {
  return group.backend() != nullptr ? Key{group.backend()} : Key{group.process_group().get()};
}

struct Entry {
  Key key;
  std::function<void()> callback;
  shm::OwningProcess owner{};  // A forked child has nothing of its parent's to release.
};

// An entry is taken out before it is used, since running or destroying a callback may call back
// into the registry.
class Registry {
 public:
  using Node = std::map<CallbackId, Entry>::node_type;

  CallbackId add(Entry entry) {
    const std::scoped_lock lock(mutex_);
    entries_.emplace(next_id_, std::move(entry));
    return next_id_++;
  }

  Node take(CallbackId id) {
    const std::scoped_lock lock(mutex_);
    return entries_.extract(id);
  }

  // Takes the newest entry with `key`, or of any group if that is null.
  Node take_newest(Key key) {
    const std::scoped_lock lock(mutex_);
    for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
      const bool is_due = key == nullptr || entry->second.key == key;
      if (is_due && entry->second.owner.is_this_process()) return entries_.extract(entry->first);
    }
    return {};
  }

  void put_back(Node node) {
    const std::scoped_lock lock(mutex_);
    entries_.insert(std::move(node));
  }

 private:
  std::mutex mutex_;
  std::map<CallbackId, Entry> entries_;
  CallbackId next_id_ = 0;
};

Registry& registry() {
  static Registry& registry = *new Registry;  // Never destroyed: callbacks may hold Python objects.
  return registry;
}

void run_callbacks(Key key, std::vector<comm::Backend*> backends, const ErrorHandler& on_error) {
  std::erase(backends, nullptr);
  // All groups hear of it before any is waited for, since a peer may be stuck in another.
  for (comm::Backend* backend : backends) backend->begin_leaving();
  for (comm::Backend* backend : backends) backend->finish_calls();

  while (Registry::Node node = registry().take_newest(key)) {
    try {
      node.mapped().callback();
    } catch (...) {
      if (on_error) {
        on_error(std::current_exception());
        continue;
      }
      registry().put_back(std::move(node));
      for (comm::Backend* backend : backends) backend->communicator().status_table().stay();
      throw;
    }
  }
}

}  // namespace

CallbackId on_teardown(std::function<void()> callback, const comm::Group* group) {
  return registry().add({group == nullptr ? nullptr : key_of(*group), std::move(callback)});
}

void cancel(CallbackId id) { registry().take(id); }

void release(comm::Backend& backend) { run_callbacks(&backend, {&backend}, {}); }

void release(const comm::Group& group, const ErrorHandler& on_error) {
  run_callbacks(key_of(group), {group.backend()}, on_error);
}

void release_world(std::span<const comm::Group> all_groups, const ErrorHandler& on_error) {
  std::vector<comm::Backend*> backends;
  for (const comm::Group& group : all_groups) backends.push_back(group.backend());
  run_callbacks(nullptr, std::move(backends), on_error);
}

}  // namespace shardwise::lifecycle
