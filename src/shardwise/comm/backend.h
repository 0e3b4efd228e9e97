#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "shardwise/comm/collectives.h"
#include "shardwise/comm/sequencer.h"
#include "shardwise/shm/communicator.h"

namespace shardwise::comm {

// While it lives, this thread's calls on the shardwise backend carry `label`, which the ranks
// compare like the rest of a call and which error messages quote.
class ScopedLabel {
 public:
  explicit ScopedLabel(std::string label);
  ScopedLabel(const ScopedLabel&) = delete;
  ScopedLabel& operator=(const ScopedLabel&) = delete;
  ~ScopedLabel();

  static const std::string& current();

 private:
  std::string outer_;
};

// The c10d backend "shardwise": collectives on CPU tensors through shared memory. A synchronous
// call runs on the caller's thread, and an asynchronous one on the backend's.
class Backend final : public c10d::Backend {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  using Tensors = std::vector<at::Tensor>;

  static constexpr const char* kName = "shardwise";

  // Collective.
  Backend(c10d::Store& store, const shm::Membership& members);

  const std::string getBackendName() const override { return kName; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override { options_->timeout = timeout; }

  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;

  // Finishes the calls in flight and leaves the group, without waiting for other ranks to.
  void shutdown() override;
  // Leaves the group at once. Calls in flight fail.
  void abort() override;

  // Runs `collective(context)` on this thread, after the calls in flight.
  template <class Collective>
  auto run(const Collective& collective, std::chrono::milliseconds timeout = c10d::kUnsetTimeout) {
    const shm::CallOptions options = call_options(timeout);
    const auto turn = sequencer_.take_turn();
    return collective(on_host::Context{*communicator_, options});
  }

 private:
  shm::CallOptions call_options(std::chrono::milliseconds timeout) const;

  template <class CallOptions, class Collective>
  WorkPtr submit(c10d::OpType type, Tensors outputs, const CallOptions& options,
                 Collective collective);

  c10::intrusive_ptr<Options> options_;
  std::unique_ptr<shm::Communicator> communicator_;
  Sequencer sequencer_;  // Last, so that its jobs end before the communicator does.
};

}  // namespace shardwise::comm
