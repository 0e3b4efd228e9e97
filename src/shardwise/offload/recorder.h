#pragma once

#include <cstdint>
#include <vector>

#include "shardwise/plan/residency.h"

namespace shardwise::offload {

// What autograd does at a tick. Two steps are alike if their events are.
struct Event {
  enum class Kind : std::uint8_t { kSave, kUse };

  Kind kind = Kind::kSave;
  std::size_t storage = 0;
  std::int64_t bytes = 0;

  bool operator==(const Event&) const = default;
};

// The state of memory after a tick, in bytes.
struct Sample {
  double seconds = 0;  // This is the time spent computing since the step began.
  std::int64_t resident = 0;
  std::int64_t away = 0;
  std::int64_t reserved = 0;
};

// Writes the trace of one step. What it is told between ticks holds from the next.
class Recorder {
 public:
  // Returns the number of a storage that is new to this step.
  std::size_t add();
  void note_idle(std::size_t storage, std::int64_t bytes);
  void note_in_use(std::size_t storage);
  void note_freed(std::size_t storage);
  void tick(const Event& event, const Sample& sample);

  std::int64_t now() const { return std::ssize(events_); }
  const std::vector<Event>& events() const { return events_; }
  const std::vector<Sample>& samples() const { return samples_; }
  // Returns the trace so far, in which whatever has not ended ends now.
  plan::Trace trace() const;

 private:
  std::vector<plan::Lifetime> storages_;
  std::vector<Event> events_;
  std::vector<Sample> samples_;
};

}  // namespace shardwise::offload
