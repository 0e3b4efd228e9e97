#pragma once

// Release callbacks: what must be done before a process group goes. Each runs once, the newest
// first. While they run, the rank counts as leaving: a peer in an ordinary collective with it
// fails, whereas the collectives in callbacks meet each other.

#include <cstdint>
#include <exception>
#include <functional>
#include <span>

#include "shardwise/comm/group.h"

namespace shardwise::lifecycle {

using CallbackId = std::uint64_t;

// `callback` runs before `group` is torn down, or the world if that is sooner or `group` is null.
CallbackId on_teardown(std::function<void()> callback, const comm::Group* group = nullptr);
// Cancels a callback, unless it has run.
void cancel(CallbackId id);

// A callback that is cancelled with its owner.
class Registration {
 public:
  Registration(std::function<void()> callback, const comm::Group& group)
      : id_(on_teardown(std::move(callback), &group)) {}
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;
  ~Registration() { cancel(id_); }

 private:
  CallbackId id_;
};

// Takes the exception of a callback, which is then dropped so that teardown can go on.
using ErrorHandler = std::function<void(const std::exception_ptr&)>;

// These begin a teardown: they finish the collectives in flight, and run the callbacks. If one
// throws and is not forgiven, it stays registered with those that have not run, and the rank stays
// in its groups. The shardwise backend calls the first itself; on others, call one before shutdown.
void release(comm::Backend& backend);
void release(const comm::Group& group, const ErrorHandler& on_error = {});
void release_world(std::span<const comm::Group> all_groups, const ErrorHandler& on_error = {});

}  // namespace shardwise::lifecycle
