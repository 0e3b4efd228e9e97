#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardwise/shm/hierarchy.h"
#include "shardwise/shm/host.h"
#include "shardwise/shm/mailroom.h"

namespace shardwise::shm {

// One member's end of a group: collectives and messages on bytes.
//
// A list has a part for each member, and parts may differ in size. Inputs and outputs may overlap
// in any way. One thread at a time may make collective calls.
class Communicator {
 public:
  using DType = kernels::DType;
  using Reduction = kernels::Reduction;

  // Collective. A group on several hosts needs a `network`.
  Communicator(const Membership& members, const ShareInvitation& share,
               std::unique_ptr<Network> network = nullptr);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() { close(); }

  const Membership& members() const { return roster_.members(); }
  int rank() const { return members().rank; }
  int size() const { return members().size(); }

  void barrier(const CallOptions& options = {});
  void broadcast(Output buffer, DType dtype, int root, const CallOptions& options = {});
  // Changes only the root's buffer.
  void reduce(Output buffer, Reduction reduction, int root, const CallOptions& options = {});
  void all_reduce(Output buffer, Reduction reduction, const CallOptions& options = {});
  // Only the root's list counts in these two.
  void gather(Outputs outputs, Input input, DType dtype, int root, const CallOptions& options = {});
  void scatter(Output output, Inputs inputs, DType dtype, int root,
               const CallOptions& options = {});
  void all_gather(Outputs outputs, Input input, DType dtype, const CallOptions& options = {});
  void reduce_scatter(Output output, Inputs inputs, Reduction reduction,
                      const CallOptions& options = {});
  void all_to_all(Outputs outputs, Inputs inputs, DType dtype, const CallOptions& options = {});

  // Every member's text, of any length.
  std::vector<std::string> exchange(const std::string& text, const CallOptions& options = {});

  // Zeroed memory that every member has mapped, and that outlives the communicator. For a group on
  // one host. If the memory is not to be had, all members raise and the group goes on.
  std::shared_ptr<Segment> allocate(std::size_t bytes, const CallOptions& options = {});

  // Any thread may use the rest.
  Roster& roster() { return roster_; }
  Mailroom& mailroom() { return mailroom_; }
  std::vector<int> latecomers() const { return transport_->latecomers(); }
  // Leaves the group and ends its threads. Calls in progress fail.
  void close();

 private:
  Call begin(Header header, const CallOptions& options);
  Header rooted(Header header, int root) const;
  Reduction resolve(Reduction reduction) const;
  void check_list(std::size_t parts) const;
  void route(Header header, Outputs outputs, Inputs inputs, const CallOptions& options);

  Links links_;
  Roster roster_;
  Host host_;
  std::unique_ptr<Bridge> bridge_;
  std::unique_ptr<Hierarchy> hierarchy_;
  Transport* transport_;
  Mailroom mailroom_;

  // Scratch, to keep calls free of allocation.
  Ledger ledger_;
  std::vector<Input> inputs_;
  std::vector<Output> outputs_;
};

}  // namespace shardwise::shm
