#pragma once

// What each worker of this process does, and when.

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shardwise::moe::profile {

enum class Activity : std::uint8_t { kWaiting, kMoving, kComputing };

struct Span {
  std::string name;
  Activity activity;
  int worker = 0;
  std::string pass{};  // The layer, and the direction.
  std::optional<std::int64_t> expert{};
  std::optional<std::int64_t> rows{};
  double start = 0;  // In seconds since the epoch.
  double seconds = 0;
};

// Throws std::logic_error if profiling has started already.
void start();
std::vector<Span> stop();

inline std::atomic<bool> is_on{false};

// Records its own lifetime as the Span that `describe()` gives. It is only called if need be.
class Scope {
 public:
  template <class Describe>
  explicit Scope(const Describe& describe) {
    if (is_on.load(std::memory_order_relaxed)) open(describe());
  }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() {
    if (span_) close(*span_);
  }

 private:
  void open(Span span);
  static void close(Span& span);

  std::optional<Span> span_;
};

}  // namespace shardwise::moe::profile
