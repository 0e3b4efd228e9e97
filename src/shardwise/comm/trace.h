#pragma once

// Observers of this process's collectives. The shardwise backend reports every call made on it, and
// `Group` the library's calls on other backends, so each is seen once.

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

namespace shardwise::trace {

struct Event {
  std::string name;  // As in torch.distributed: "all_reduce".
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> outputs;
  std::vector<int> ranks;  // These are the group's members, as ranks of the job.
  std::string phase{};
  std::string module{};
  std::string label{};
  std::size_t bytes = 0;  // This counts the inputs or the outputs, whichever is more.
  std::optional<at::ScalarType> dtype{};
  double start = 0;  // In seconds since the epoch.
  double seconds = 0;
};

// Runs after each collective that succeeds, on the thread that ends it, before anyone who waits for
// it goes on. What it throws is dropped, and its own collectives are not traced.
using Observer = std::function<void(const Event&)>;
using ObserverId = std::uint64_t;

// Any thread may call these two, in any order.
ObserverId add_observer(Observer observer);
void remove_observer(ObserverId id);

inline std::atomic<bool> has_observers{false};

// One collective on its way to the observers that were there when it was called.
class Span {
 public:
  // Returns null if there is no observer. `describe()` gives an Event that is filled up to its
  // `ranks`.
  template <class Describe>
  static std::shared_ptr<Span> open(const Describe& describe) {
    return has_observers.load(std::memory_order_relaxed) ? open(describe()) : nullptr;
  }

  // Starts the clock again, so that time in the queue does not count.
  void restart();
  // Reports the event. Later calls do nothing.
  void close();
  // Keeps the event of a call that failed from being reported.
  void drop() { subscriptions_.clear(); }

  struct Subscription;

 private:
  static std::shared_ptr<Span> open(Event event);

  Event event_;
  std::chrono::steady_clock::time_point start_;
  std::vector<std::shared_ptr<Subscription>> subscriptions_;
};

}  // namespace shardwise::trace
