#pragma once

// Collectives among neighbours. Each member *offers* its parts, and reads those offered to it.
//
// Parts are *staged*: they pass through the boxes, a piece a round. But if all members have their
// buffers in one segment, large parts are *mapped*: they are read where they lie, between two
// rounds.
//
// Reductions run in rank order, so every member gets the same bits.

#include <vector>

#include "shardwise/kernels/copy.h"
#include "shardwise/shm/board.h"
#include "shardwise/shm/boxes.h"
#include "shardwise/shm/transport.h"

namespace shardwise::shm {

class Host final : public Transport {
 public:
  // Collective among neighbours.
  Host(Roster& roster, const Links& links);

  void barrier(const Call& call) override { board_.round(call); }
  void all_gather(const Call& call, Outputs outputs, Input input) override;
  void all_to_all(const Call& call, Outputs outputs, Inputs inputs) override;
  void reduce_scatter(const Call& call, Output output, Inputs inputs,
                      kernels::Reduction reduction) override;
  void all_reduce(const Call& call, Output buffer, kernels::Reduction reduction) override;
  std::vector<int> latecomers() const override { return board_.latecomers(); }

 private:
  // The bytes of each part that `sources_` lead to.
  struct Stretch {
    std::size_t start = 0;
    std::size_t limit = 0;
    bool is_all_mapped = false;
  };

  int size() const { return board_.size(); }
  int place() const { return board_.place(); }

  // `offered` has a part for each member, or one for all. `landing` is where this member's result
  // goes, or the largest such place.
  template <class Read>
  void exchange(const Call& call, Inputs offered, Input landing, const Read& read);
  void plan_staging(Inputs offered, std::size_t start);
  void stage();
  void stage_offsets(Inputs offered, const Segment& segment);
  void locate(Inputs offered, std::size_t start, const Segment* common);
  bool uses_lanes(Inputs offered) const { return offered.size() > 1 || size() == 2; }
  std::size_t piece_bytes(Inputs offered) const;

  void move(const Call& call, Outputs outputs, Inputs offered);
  void reduce(Output output, Stretch stretch, kernels::Reduction reduction);
  void reduce_for_all(Output share, kernels::Reduction reduction);

  Roster& roster_;
  Board board_;
  Boxes boxes_;

  // Scratch, to keep calls free of allocation.
  std::vector<const std::byte*> sources_;
  std::vector<kernels::Copy> staging_;  // What is still to be put in the boxes, by reader.
  Shares shares_;
};

}  // namespace shardwise::shm
