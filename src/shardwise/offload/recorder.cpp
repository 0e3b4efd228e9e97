#include "shardwise/offload/recorder.h"

#include <algorithm>
#include <limits>

namespace shardwise::offload {
namespace {

constexpr std::int64_t kNotYet = std::numeric_limits<std::int64_t>::max();

bool is_in_use(const plan::Lifetime& life) {
  return !life.uses.empty() && life.uses.back().stop == kNotYet;
}

}  // namespace

std::size_t Recorder::add() {
  storages_.push_back({.span = {kNotYet, kNotYet}});
  return storages_.size() - 1;
}

void Recorder::note_idle(std::size_t storage, std::int64_t bytes) {
  plan::Lifetime& life = storages_[storage];
  life.bytes = bytes;
  life.span.start = std::min(life.span.start, now());
  if (is_in_use(life)) life.uses.back().stop = now();
}

void Recorder::note_in_use(std::size_t storage) {
  plan::Lifetime& life = storages_[storage];
  if (!is_in_use(life)) life.uses.push_back({now(), kNotYet});
}

void Recorder::note_freed(std::size_t storage) { storages_[storage].span.stop = now(); }

void Recorder::tick(const Event& event, const Sample& sample) {
  events_.push_back(event);
  samples_.push_back(sample);
}

plan::Trace Recorder::trace() const {
  plan::Trace trace{storages_};
  for (plan::Lifetime& life : trace.storages) {
    life.span.stop = std::min(life.span.stop, now());
    life.span.start = std::min(life.span.start, life.span.stop);
    if (is_in_use(life)) life.uses.back().stop = life.span.stop;
    std::erase_if(life.uses, [](const Interval& use) { return use.size() <= 0; });
  }
  for (const Sample& sample : samples_) {
    trace.seconds.push_back(sample.seconds);
    trace.reserved.push_back(sample.reserved);
  }
  return trace;
}

}  // namespace shardwise::offload
