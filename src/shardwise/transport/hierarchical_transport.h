#pragma once

// Collectives across hosts. Bytes cross between a member and its proxies only, and shared memory
// does the rest: a proxy hands round what it gets, and sends back what its host has summed. A part
// that is meant for all thus reaches a host once, and every member shares in the work.
//
// Sums run in rank order within a host, and then in the order of the hosts.

#include <vector>

#include "shardwise/transport/host_transport.h"
#include "shardwise/transport/remote_peers.h"

namespace shardwise::transport {

class HierarchicalTransport final : public Transport {
 public:
  HierarchicalTransport(shm::StatusTable& status_table, HostTransport& host,
                        RemotePeers& remote_peers);

  void barrier(const shm::Call& call) override;
  void all_gather(const shm::Call& call, Outputs outputs, shm::Input input) override;
  void all_to_all(const shm::Call& call, Outputs outputs, Inputs inputs) override;
  void reduce_scatter(const shm::Call& call, shm::Output output, Inputs inputs,
                      kernels::Reduction reduction) override;
  void all_reduce(const shm::Call& call, shm::Output buffer, kernels::Reduction reduction) override;
  std::vector<int> stragglers() const override { return remote_peers_.barrier().stragglers(); }

 private:
  static constexpr int kNobody = -1;
  // A proxy may speak for several members, so the neighbours serve them in batches. A batch has,
  // for each neighbour, one member that it speaks for, or nobody.
  using Batch = std::vector<int>;

  // Calls `send(start)`, holds a round and calls `finish(start)`, for one piece after another. That
  // bounds the bytes in transit.
  template <class Send, class Finish>
  void in_pieces(const shm::Call& call, Inputs offered, const Send& send, const Finish& finish);
  template <class Part>
  std::vector<Part> pieces(std::span<const Part> parts, const Batch& members,
                           std::size_t start) const;
  template <class Ready>
  void wait_for(const shm::Call& call, int member, const Ready& is_ready);
  Packet await(const shm::Call& call, int member);
  void flush(const shm::Call& call);

  shm::StatusTable& status_table_;
  HostTransport& host_;
  RemotePeers& remote_peers_;
  int own_host_;
  int place_;                            // This is the member's index among its neighbours.
  std::vector<std::vector<int>> hosts_;  // This lists the members on each host.
  std::vector<int> proxies_;             // This member has one proxy on each host.
  std::vector<Batch> batches_;           // Each member of another host is in one of them.
  std::size_t piece_bytes_;
};

}  // namespace shardwise::transport
