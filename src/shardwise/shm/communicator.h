#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "shardwise/kernels/reduce.h"
#include "shardwise/shm/board.h"

namespace shardwise::shm {

// `count` contiguous elements.
template <class Byte>
struct Elements {
  Byte* data = nullptr;
  std::size_t count = 0;
};
using Input = Elements<const std::byte>;
using Output = Elements<std::byte>;

// Collectives among the ranks of one host. Data of any size passes through the board's outboxes
// piece by piece. Reductions run in rank order, so every member gets the same bits.
//
// One thread at a time may call a communicator; `leave` is the exception.
class Communicator {
 public:
  // Collective.
  Communicator(const Membership& members, const ShareInvitation& share);

  int rank() const { return members_.rank; }
  int size() const { return members_.size(); }

  void barrier(const CallOptions& options = {});
  void broadcast(Output buffer, kernels::DType dtype, int root, const CallOptions& options = {});
  void all_reduce(Output buffer, kernels::Reduction reduction, const CallOptions& options = {});

  // `outputs` has one entry for each member. Their counts may differ, and `input` has as many
  // elements as this member's.
  void all_gather(std::span<const Output> outputs, const std::byte* input, kernels::DType dtype,
                  const CallOptions& options = {});

  // The mirror image: `output` becomes the reduction of what all members hold for this one.
  void reduce_scatter(std::byte* output, std::span<const Input> inputs,
                      kernels::Reduction reduction, const CallOptions& options = {});

  // Zeroed memory that every member has mapped. It outlives the communicator.
  std::shared_ptr<Segment> allocate(std::size_t bytes, const CallOptions& options = {});

  void leave() { board_.leave(); }

 private:
  void gather(const Header& header, std::span<const Output> outputs, const std::byte* input,
              const CallOptions& options);
  void scatter_reduced(const Header& header, std::byte* output, std::span<const Input> inputs,
                       kernels::Reduction reduction, const CallOptions& options);
  std::size_t lane_bytes() const;

  Membership members_;
  Links links_;
  Board board_;
  std::vector<const std::byte*> sources_;  // Scratch, to keep small calls free of allocation.
};

}  // namespace shardwise::shm
