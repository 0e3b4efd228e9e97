#pragma once

// Collectives across hosts. Bytes cross between a member and its proxies only, and shared memory
// does the rest: a proxy hands round what it gets, and sends back what its host has summed. A part
// that is meant for all thus reaches a host once, and every member shares in the work.
//
// Sums run in rank order within a host, and then in the order of the hosts.

#include <vector>

#include "shardwise/shm/bridge.h"
#include "shardwise/shm/host.h"

namespace shardwise::shm {

class Hierarchy final : public Transport {
 public:
  Hierarchy(Roster& roster, Host& host, Bridge& bridge);

  void barrier(const Call& call) override;
  void all_gather(const Call& call, Outputs outputs, Input input) override;
  void all_to_all(const Call& call, Outputs outputs, Inputs inputs) override;
  void reduce_scatter(const Call& call, Output output, Inputs inputs,
                      kernels::Reduction reduction) override;
  void all_reduce(const Call& call, Output buffer, kernels::Reduction reduction) override;
  std::vector<int> latecomers() const override { return bridge_.board().latecomers(); }

 private:
  static constexpr int kNobody = -1;
  // For each neighbour, one member that it speaks for, or nobody.
  using Shift = std::vector<int>;

  // A piece at a time, which bounds what is in transit: `send(start)`, a round, `finish(start)`.
  template <class Send, class Finish>
  void in_pieces(const Call& call, Inputs offered, const Send& send, const Finish& finish);
  template <class Part>
  std::vector<Part> pieces(std::span<const Part> parts, const Shift& members,
                           std::size_t start) const;
  template <class Ready>
  void wait_for(const Call& call, int member, const Ready& is_ready);
  Parcel await(const Call& call, int member);
  void flush(const Call& call);

  Roster& roster_;
  Host& host_;
  Bridge& bridge_;
  int own_host_;
  int place_;                            // Among the neighbours.
  std::vector<std::vector<int>> hosts_;  // The members on each.
  std::vector<int> proxies_;             // This member's, on each host.
  std::vector<Shift> shifts_;            // Each member of another host is in one of them.
  std::size_t piece_bytes_;
};

}  // namespace shardwise::shm
