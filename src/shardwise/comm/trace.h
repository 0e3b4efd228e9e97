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
  std::vector<int> ranks;  // Of the group, as ranks of the job.
  std::string phase{};
  std::string module{};
  std::string label{};
  std::size_t bytes = 0;  // Of the inputs or of the outputs, whichever is more.
  std::optional<at::ScalarType> dtype{};
  double start = 0;  // In seconds since the epoch.
  double seconds = 0;
};

// Runs after each collective that succeeds, on the thread that ends it, before anyone who waits for
// it goes on. What it throws is dropped, and its own collectives are not traced.
using Observer = std::function<void(const Event&)>;
using ObserverId = std::uint64_t;

// From any thread, in any order.
ObserverId add_observer(Observer observer);
void remove_observer(ObserverId id);

inline std::atomic<bool> has_observers{false};

// One collective on its way to the observers that were there when it was called.
class Span {
 public:
  // Null if nobody is looking. `describe()` gives an Event, up to its `ranks`.
  template <class Describe>
  static std::shared_ptr<Span> open(const Describe& describe) {
    return has_observers.load(std::memory_order_relaxed) ? open(describe()) : nullptr;
  }

  // For a call that had to queue.
  void restart();
  // Only the first time counts.
  void close();
  // For a call that failed.
  void drop() { subscriptions_.clear(); }

  struct Subscription;

 private:
  static std::shared_ptr<Span> open(Event event);

  Event event_;
  std::chrono::steady_clock::time_point start_;
  std::vector<std::shared_ptr<Subscription>> subscriptions_;
};

}  // namespace shardwise::trace
