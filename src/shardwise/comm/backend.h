#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "shardwise/comm/collectives.h"
#include "shardwise/comm/network.h"
#include "shardwise/comm/sequencer.h"
#include "shardwise/comm/work.h"
#include "shardwise/transport/communicator.h"

namespace shardwise::comm {

// The c10d backend "shardwise", for CPU tensors: shared memory within a host, and another backend
// between hosts. A synchronous call runs on the caller's thread, and an asynchronous one on the
// backend's. Messages are independent of collectives, and may pass them.
class Backend final : public c10d::Backend {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  using Tensors = std::vector<at::Tensor>;
  using Splits = std::vector<std::int64_t>;
  using Context = on_tensors::Context;

  static constexpr const char* kName = "shardwise";

  // Collective. Without `between_hosts` a group on several hosts is refused. A subgroup learns
  // from `world` of a rank that dies before it joins, and of how many share the cores.
  Backend(const c10::intrusive_ptr<c10d::Store>& store, const shm::Membership& members,
          const BackendFactory& between_hosts = {}, const Backend* world = nullptr);
  ~Backend() override;

  const std::string getBackendName() const override { return kName; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override { options_->timeout = timeout; }
  std::uint64_t getSequenceNumberForGroup() override { return calls_; }

  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override;

  WorkPtr gather(std::vector<Tensors>& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override;
  // NOLINTNEXTLINE(*-override): older versions of torch lack it.
  WorkPtr gather_into_tensor(at::Tensor& output, at::Tensor& input,
                             const c10d::GatherOptions& options);
  WorkPtr scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                  const c10d::ScatterOptions& options) override;

  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;

  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, Splits& output_splits,
                        Splits& input_splits, const c10d::AllToAllOptions& options) override;

  WorkPtr send(Tensors& tensors, int destination, int tag) override;
  WorkPtr recv(Tensors& tensors, int source, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

  // Finishes the collectives in flight, runs the group's release callbacks, and leaves the group
  // without waiting for other ranks to. If a callback throws, the group stays.
  void shutdown() override;
  // Leaves the group at once. Calls in flight fail.
  void abort() override;

  // The rest is not c10d's interface, and is for the library's own use.

  transport::Communicator& communicator() const { return *communicator_; }
  shm::Duration timeout() const { return options_->timeout; }

  // Runs `collective(context)` on this thread, after the calls in flight, as a call of `kind`.
  template <class Collective>
  WorkPtr run(shm::CallKind kind, at::TensorList inputs, at::TensorList outputs,
              const Collective& collective,
              std::chrono::milliseconds timeout = c10d::kUnsetTimeout);

  // Tells the others that this rank makes no ordinary call beyond those in flight.
  void begin_leaving();
  void finish_calls();
  // Leaves the group if it has calls in flight.
  void abandon_calls() {
    if (!sequencer_->is_idle()) abort();
  }

 private:
  shm::CallOptions call_options(std::chrono::milliseconds timeout);

  template <class CallOptions, class Collective>
  WorkPtr submit(shm::CallKind kind, at::TensorList inputs, at::TensorList outputs,
                 const CallOptions& options, Collective collective);

  c10::intrusive_ptr<Options> options_;
  shm::OwningProcess owner_;
  std::atomic<std::uint64_t> calls_ = 0;
  std::shared_ptr<transport::Communicator> communicator_;
  std::unique_ptr<Sequencer> sequencer_ = std::make_unique<Sequencer>();
};

template <class Collective>
Backend::WorkPtr Backend::run(shm::CallKind kind, at::TensorList inputs, at::TensorList outputs,
                              const Collective& collective, std::chrono::milliseconds timeout) {
  const shm::CallOptions options = call_options(timeout);
  auto work = c10::make_intrusive<Work>(communicator_, kind, inputs, outputs);
  try {
    const Sequencer::Turn turn(*sequencer_, communicator_->status_table());
    work->start();
    collective(Context{*communicator_, options});
  } catch (...) {
    work->complete(std::current_exception());
    throw;
  }
  work->report();
  work->complete(nullptr);
  return work;
}

}  // namespace shardwise::comm
