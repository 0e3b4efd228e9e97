#pragma once

// Collectives among neighbours. Each member offers its parts, and reads those offered to it.
//
// Parts are *staged*: they pass through the staging buffers, a piece a round. But if all members
// have their buffers in one segment, large parts are *mapped*: they are read where they lie,
// between two rounds.
//
// Reductions run in rank order, so every member gets the same bits.

#include <vector>

#include "shardwise/kernels/copy.h"
#include "shardwise/shm/barrier.h"
#include "shardwise/shm/staging_buffers.h"
#include "shardwise/transport/transport.h"

namespace shardwise::transport {

class HostTransport final : public Transport {
 public:
  // Collective among neighbours.
  HostTransport(shm::StatusTable& status_table, const shm::LocalSockets& sockets);

  void barrier(const shm::Call& call) override { barrier_.round(call); }
  void all_gather(const shm::Call& call, Outputs outputs, shm::Input input) override;
  void all_to_all(const shm::Call& call, Outputs outputs, Inputs inputs) override;
  void reduce_scatter(const shm::Call& call, shm::Output output, Inputs inputs,
                      kernels::Reduction reduction) override;
  void all_reduce(const shm::Call& call, shm::Output buffer, kernels::Reduction reduction) override;
  std::vector<int> stragglers() const override { return barrier_.stragglers(); }

 private:
  // The range of bytes, in each part, that `sources_` point to.
  struct Range {
    std::size_t start = 0;
    std::size_t limit = 0;
    bool is_all_mapped = false;
  };

  int size() const { return barrier_.size(); }
  int place() const { return barrier_.place(); }

  // `offered` has a part for each member, or one for all. `destination` is where this member's
  // result goes, or the largest such place.
  template <class Read>
  void exchange(const shm::Call& call, Inputs offered, shm::Input destination, const Read& read);
  void plan_staging(Inputs offered, std::size_t start);
  void stage();
  void stage_offsets(Inputs offered, const shm::Segment& segment);
  void locate(Inputs offered, std::size_t start, const shm::Segment* common);
  bool uses_pair_buffers(Inputs offered) const { return offered.size() > 1 || size() == 2; }
  std::size_t piece_bytes(Inputs offered) const;

  void move(const shm::Call& call, Outputs outputs, Inputs offered);
  void reduce(shm::Output output, Range range, kernels::Reduction reduction);
  void reduce_for_all(shm::Output share, kernels::Reduction reduction);

  shm::StatusTable& status_table_;
  shm::Barrier barrier_;
  shm::StagingBuffers staging_buffers_;

  // These are kept between calls, so that a call allocates nothing.
  std::vector<const std::byte*> sources_;
  // These are the copies into the staging buffers that are still to be made, one for each reader.
  std::vector<kernels::Copy> staging_;
  Shares shares_;
};

}  // namespace shardwise::transport
