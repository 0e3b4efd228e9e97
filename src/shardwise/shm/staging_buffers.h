#pragma once

// The shared memory through which neighbours pass bytes, in *turns*: each writes, a round ends, and
// each reads. Whoever is past the round of one turn knows that all have read the turn before.
//
// Bytes for all go in a member's two outboxes, in alternation. Bytes for one member go in the two
// buffers of that pair, which swap direction every turn. A member thus writes over what it has just
// read, in cache lines that it already holds. Between cores that share no cache, that is twice as
// fast.

#include <cstddef>
#include <memory>

#include "shardwise/shm/local_sockets.h"
#include "shardwise/shm/segment.h"

namespace shardwise::shm {

class StagingBuffers {
 public:
  static constexpr std::size_t kOutboxBytes = 256 * kKiB;

  StagingBuffers(const LocalSockets& sockets, int places)
      : places_(places),
        pair_buffer_bytes_(round_up(2 * kOutboxBytes / places, kPage)),
        segment_(Segment::map(sockets.share_memory(places * member_bytes()))) {}

  std::size_t pair_buffer_bytes() const { return pair_buffer_bytes_; }

  void begin_turn() { is_odd_ = !is_odd_; }

  std::byte* outbox(int owner) const { return memory_of(owner) + (is_odd_ ? kOutboxBytes : 0); }

  std::byte* pair_buffer(int from, int to) const {
    return memory_of(is_odd_ ? to : from) + (2 * kOutboxBytes) +
           ((is_odd_ ? from : to) * pair_buffer_bytes_);
  }

 private:
  std::size_t member_bytes() const { return (2 * kOutboxBytes) + (places_ * pair_buffer_bytes_); }
  std::byte* memory_of(int place) const { return segment_->data() + (place * member_bytes()); }

  int places_;
  std::size_t pair_buffer_bytes_;
  std::shared_ptr<Segment> segment_;
  bool is_odd_ = false;
};

}  // namespace shardwise::shm
