#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardwise/transport/hierarchical_transport.h"
#include "shardwise/transport/host_transport.h"
#include "shardwise/transport/point_to_point.h"

namespace shardwise::transport {

// One member's end of a group: collectives and messages on bytes.
//
// A list has a part for each member, and parts may differ in size. Inputs and outputs may overlap
// in any way. One thread at a time may make collective calls.
class Communicator {
 public:
  using DType = kernels::DType;
  using Reduction = kernels::Reduction;

  // Collective. A group on several hosts needs a `network`.
  Communicator(const shm::Membership& members, const shm::ShareInvitation& share,
               std::unique_ptr<Network> network = nullptr);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() { close(); }

  const shm::Membership& members() const { return status_table_.members(); }
  int rank() const { return members().rank; }
  int size() const { return members().size(); }

  void barrier(const shm::CallOptions& options = {});
  void broadcast(shm::Output buffer, DType dtype, int root, const shm::CallOptions& options = {});
  // Changes only the root's buffer.
  void reduce(shm::Output buffer, Reduction reduction, int root,
              const shm::CallOptions& options = {});
  void all_reduce(shm::Output buffer, Reduction reduction, const shm::CallOptions& options = {});
  // `gather` and `scatter` read the list of the root alone.
  void gather(Outputs outputs, shm::Input input, DType dtype, int root,
              const shm::CallOptions& options = {});
  void scatter(shm::Output output, Inputs inputs, DType dtype, int root,
               const shm::CallOptions& options = {});
  void all_gather(Outputs outputs, shm::Input input, DType dtype,
                  const shm::CallOptions& options = {});
  void reduce_scatter(shm::Output output, Inputs inputs, Reduction reduction,
                      const shm::CallOptions& options = {});
  void all_to_all(Outputs outputs, Inputs inputs, DType dtype,
                  const shm::CallOptions& options = {});

  // Sends `text`, of any length, to all members, and returns the text of each.
  std::vector<std::string> exchange(const std::string& text, const shm::CallOptions& options = {});

  // Returns zeroed memory that every member has mapped, and that outlives the communicator. The
  // group must be on one host. If the memory is not to be had, all members raise and the group goes
  // on.
  std::shared_ptr<shm::Segment> allocate(std::size_t bytes, const shm::CallOptions& options = {});

  // Any thread may use the rest.
  shm::StatusTable& status_table() { return status_table_; }
  PointToPoint& point_to_point() { return point_to_point_; }
  std::vector<int> stragglers() const { return transport_->stragglers(); }
  // Leaves the group and ends its threads. Calls in progress fail.
  void close();

 private:
  shm::Call begin(shm::Header header, const shm::CallOptions& options);
  shm::Header rooted(shm::Header header, int root) const;
  Reduction resolve(Reduction reduction) const;
  void check_list(std::size_t parts) const;
  void route(shm::Header header, Outputs outputs, Inputs inputs, const shm::CallOptions& options);

  shm::LocalSockets sockets_;
  shm::StatusTable status_table_;
  HostTransport host_;
  std::unique_ptr<RemotePeers> remote_peers_;
  std::unique_ptr<HierarchicalTransport> hierarchy_;
  Transport* transport_;
  PointToPoint point_to_point_;

  // These are kept between calls, so that a call allocates nothing.
  shm::PartSizes part_sizes_;
  std::vector<shm::Input> inputs_;
  std::vector<shm::Output> outputs_;
};

}  // namespace shardwise::transport
