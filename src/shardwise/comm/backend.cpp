#include "shardwise/comm/backend.h"

#include "shardwise/comm/lifecycle.h"
#include "shardwise/comm/origin.h"
#include "shardwise/comm/rendezvous.h"

namespace shardwise::comm {
namespace {

using on_tensors::Context;
using on_tensors::Parts;
using shm::CallKind;
using Tensors = Backend::Tensors;

on_tensors::Op op_of(const c10d::ReduceOp& op) {
  using enum kernels::ReduceOp;
  switch (op.op_) {
    case c10d::ReduceOp::SUM:
      return {kSum};
    case c10d::ReduceOp::AVG:
      return {kAvg};
    case c10d::ReduceOp::PRODUCT:
      return {kProduct};
    case c10d::ReduceOp::MIN:
      return {kMin};
    case c10d::ReduceOp::MAX:
      return {kMax};
    case c10d::ReduceOp::BAND:
      return {kBitAnd};
    case c10d::ReduceOp::BOR:
      return {kBitOr};
    case c10d::ReduceOp::BXOR:
      return {kBitXor};
    default:
      const auto* factor = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
      TORCH_CHECK_VALUE(factor != nullptr, "PREMUL_SUM needs a factor");
      return {kSum, factor->tensor_factor.defined() ? factor->tensor_factor.item<double>()
                                                    : factor->double_factor};
  }
}

// c10d's lists date from when one process could drive several devices.
template <class T>
const T& only(const std::vector<T>& list) {
  TORCH_CHECK_VALUE(list.size() == 1, "the shardwise backend takes one tensor a call, got ",
                    list.size());
  return list.front();
}

// Returns the list that only the root passes, or an empty one on the other ranks.
Tensors at_root(const std::vector<Tensors>& lists) {
  return lists.empty() ? Tensors{} : only(lists);
}

// A call on several tensors, as `collective(context, index)` for each. The ranks compare how many.
template <class Collective>
auto coalesced(std::size_t inputs, std::size_t outputs, Collective collective) {
  TORCH_CHECK_VALUE(inputs == outputs, "a coalesced call needs an output for each input, got ",
                    outputs, " for ", inputs);
  return [count = inputs, collective = std::move(collective)](Context context) {
    shm::CallOptions options = context.options;
    if (count != 1)
      options.label += c10::str(options.label.empty() ? "" : ", ", "one of ", count, " tensors");
    const Context counted{context.communicator, options, context.is_dry_run};
    if (count == 0) on_tensors::barrier(counted);
    for (std::size_t i = 0; i < count; ++i) collective(counted, i);
  };
}

}  // namespace

Backend::Backend(const c10::intrusive_ptr<c10d::Store>& store, const shm::Membership& members,
                 const BackendFactory& between_hosts, const Backend* world)
    : c10d::Backend(members.rank, members.size()),
      options_(c10::make_intrusive<Options>(kName, members.timeout)),
      communicator_(
          rendezvous(store, members, between_hosts,
                     world == nullptr ? nullptr : &world->communicator().status_table())) {
  options_->global_ranks_in_group.assign(members.job_ranks.begin(), members.job_ranks.end());
  init();
}

Backend::~Backend() {
  if (owner_.is_this_process()) {
    sequencer_->stop();
    communicator_->close();
  } else {
    // A forked child has none of the threads that these would wait for.
    new (std::nothrow) std::pair(std::move(communicator_), std::move(sequencer_));
  }
}

shm::CallOptions Backend::call_options(std::chrono::milliseconds timeout) {
  if (!owner_.is_this_process()) communicator_->status_table().check();
  calls_.fetch_add(1, std::memory_order_relaxed);
  return {current_label(), timeout == c10d::kUnsetTimeout ? options_->timeout : timeout};
}

template <class CallOptions, class Collective>
Backend::WorkPtr Backend::submit(CallKind kind, at::TensorList inputs, at::TensorList outputs,
                                 const CallOptions& options, Collective collective) {
  if (!options.asyncOp) return run(kind, inputs, outputs, collective, options.timeout);
  communicator_->status_table().check();
  collective({*communicator_, {}, /*is_dry_run=*/true});
  auto work = c10::make_intrusive<Work>(communicator_, kind, inputs, outputs);
  auto job = [communicator = communicator_, work, collective = std::move(collective),
              call = call_options(options.timeout)] {
    work->start();
    try {
      collective({*communicator, call});
    } catch (const std::exception& error) {
      // The caller has gone on, and its next call must not meet the others' part of this one.
      communicator->status_table().give_up({error.what()});
      throw;
    }
  };
  sequencer_->post({.job = std::move(job),
                    .on_success = [work] { work->report(); },
                    .done = [work](const std::exception_ptr& error) { work->complete(error); }});
  return work;
}

Backend::WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  return submit(CallKind::kBarrier, {}, {}, options, on_tensors::barrier);
}

// Every barrier here names all the ranks that are late.
void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) {
  c10d::BarrierOptions synchronous = options;
  synchronous.asyncOp = false;
  barrier(synchronous);
}

Backend::WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return submit(CallKind::kBroadcast, tensors, tensors, options,
                [tensor = only(tensors), root = static_cast<int>(options.rootRank)](
                    Context context) { on_tensors::broadcast(context, tensor, root); });
}

Backend::WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return submit(CallKind::kReduce, tensors, tensors, options,
                [tensor = only(tensors), op = op_of(options.reduceOp),
                 root = static_cast<int>(options.rootRank)](Context context) {
                  on_tensors::reduce(context, tensor, op, root);
                });
}

Backend::WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return submit(CallKind::kAllReduce, tensors, tensors, options,
                [tensor = only(tensors), op = op_of(options.reduceOp)](Context context) {
                  on_tensors::all_reduce(context, tensor, op);
                });
}

Backend::WorkPtr Backend::allreduce_sparse(Tensors& tensors,
                                           const c10d::AllreduceOptions& options) {
  return allreduce(tensors, options);
}

Backend::WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                              const c10d::AllreduceCoalescedOptions& options) {
  const auto one = [tensors, op = op_of(options.reduceOp)](Context context, std::size_t i) {
    on_tensors::all_reduce(context, tensors[i], op);
  };
  return submit(CallKind::kAllReduce, tensors, tensors, options,
                coalesced(tensors.size(), tensors.size(), one));
}

Backend::WorkPtr Backend::gather(std::vector<Tensors>& outputs, Tensors& inputs,
                                 const c10d::GatherOptions& options) {
  return submit(CallKind::kGather, inputs, at_root(outputs), options,
                [whole = Parts{at_root(outputs)}, part = only(inputs),
                 root = static_cast<int>(options.rootRank)](Context context) {
                  on_tensors::gather(context, whole, part, root);
                });
}

Backend::WorkPtr Backend::gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                             const c10d::GatherOptions& options) {
  return submit(CallKind::kGather, input, output, options,
                [whole = Parts::of(output), input, root = static_cast<int>(options.rootRank)](
                    Context context) { on_tensors::gather(context, whole, input, root); });
}

Backend::WorkPtr Backend::scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                                  const c10d::ScatterOptions& options) {
  return submit(CallKind::kScatter, at_root(inputs), outputs, options,
                [part = only(outputs), whole = Parts{at_root(inputs)},
                 root = static_cast<int>(options.rootRank)](Context context) {
                  on_tensors::scatter(context, part, whole, root);
                });
}

Backend::WorkPtr Backend::allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                                    const c10d::AllgatherOptions& options) {
  return submit(CallKind::kAllGather, inputs, only(outputs), options,
                [whole = Parts{only(outputs)}, part = only(inputs)](Context context) {
                  on_tensors::all_gather(context, whole, part);
                });
}

Backend::WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::AllgatherOptions& options) {
  return submit(CallKind::kAllGather, input, output, options,
                [whole = Parts::of(output), input](Context context) {
                  on_tensors::all_gather(context, whole, input);
                });
}

// `outputs` has a list for each rank, with a tensor for each input.
Backend::WorkPtr Backend::allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                                              const c10d::AllgatherOptions& options) {
  std::vector<Parts> wholes(inputs.size());
  Tensors all;
  for (const Tensors& of_rank : outputs) {
    TORCH_CHECK_VALUE(of_rank.size() == inputs.size(),
                      "each rank's list needs a tensor for each of ", inputs.size(),
                      " inputs, got ", of_rank.size());
    for (std::size_t i = 0; i < inputs.size(); ++i) wholes[i].tensors.push_back(of_rank[i]);
    all.insert(all.end(), of_rank.begin(), of_rank.end());
  }
  const auto one = [wholes, inputs](Context context, std::size_t i) {
    on_tensors::all_gather(context, wholes[i], inputs[i]);
  };
  return submit(CallKind::kAllGather, inputs, all, options,
                coalesced(inputs.size(), wholes.size(), one));
}

Backend::WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                          const c10d::AllgatherOptions& options) {
  const auto one = [outputs, inputs](Context context, std::size_t i) {
    on_tensors::all_gather(context, Parts::of(outputs[i]), inputs[i]);
  };
  return submit(CallKind::kAllGather, inputs, outputs, options,
                coalesced(inputs.size(), outputs.size(), one));
}

Backend::WorkPtr Backend::reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                                         const c10d::ReduceScatterOptions& options) {
  return submit(CallKind::kReduceScatter, only(inputs), outputs, options,
                [part = only(outputs), whole = Parts{only(inputs)}, op = op_of(options.reduceOp)](
                    Context context) { on_tensors::reduce_scatter(context, part, whole, op); });
}

Backend::WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                               const c10d::ReduceScatterOptions& options) {
  return submit(CallKind::kReduceScatter, input, output, options,
                [output, whole = Parts::of(input), op = op_of(options.reduceOp)](Context context) {
                  on_tensors::reduce_scatter(context, output, whole, op);
                });
}

Backend::WorkPtr Backend::reduce_scatter_tensor_coalesced(
    Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) {
  const auto one = [outputs, inputs, op = op_of(options.reduceOp)](Context context, std::size_t i) {
    on_tensors::reduce_scatter(context, outputs[i], Parts::of(inputs[i]), op);
  };
  return submit(CallKind::kReduceScatter, inputs, outputs, options,
                coalesced(inputs.size(), outputs.size(), one));
}

Backend::WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs,
                                   const c10d::AllToAllOptions& options) {
  return submit(CallKind::kAllToAll, inputs, outputs, options,
                [received = Parts{outputs}, sent = Parts{inputs}](Context context) {
                  on_tensors::all_to_all(context, received, sent);
                });
}

Backend::WorkPtr Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                        Splits& output_splits, Splits& input_splits,
                                        const c10d::AllToAllOptions& options) {
  return submit(
      CallKind::kAllToAll, input, output, options,
      [received = Parts::of(output, output_splits), sent = Parts::of(input, input_splits)](
          Context context) { on_tensors::all_to_all(context, received, sent); });
}

Backend::WorkPtr Backend::send(Tensors& tensors, int destination, int tag) {
  return MessageWork::begin(communicator_, CallKind::kSend, only(tensors), destination, tag,
                            timeout());
}

Backend::WorkPtr Backend::recv(Tensors& tensors, int source, int tag) {
  communicator_->members().check_member(source, "the source");
  return MessageWork::begin(communicator_, CallKind::kReceive, only(tensors), source, tag,
                            timeout());
}

Backend::WorkPtr Backend::recvAnysource(Tensors& tensors, int tag) {
  return MessageWork::begin(communicator_, CallKind::kReceive, only(tensors),
                            transport::PointToPoint::kAnyone, tag, timeout());
}

void Backend::begin_leaving() {
  if (!owner_.is_this_process()) return;
  if (sequencer_->is_mid_turn()) {
    communicator_->status_table().give_up({"its process group was destroyed during a collective"});
    return;
  }
  shm::StatusTable& status_table = communicator_->status_table();
  status_table.begin_teardown();
  if (sequencer_->is_idle()) {
    status_table.begin_leaving();
  } else {
    sequencer_->post(
        {.job = [communicator = communicator_] { communicator->status_table().begin_leaving(); }});
  }
}

void Backend::finish_calls() {
  if (owner_.is_this_process() && !sequencer_->is_mid_turn())
    sequencer_->drain(communicator_->status_table());
}

void Backend::shutdown() {
  if (!owner_.is_this_process()) return;
  lifecycle::release(*this);
  communicator_->close();
  if (sequencer_->is_mid_turn()) return;
  sequencer_->stop();
  const Sequencer::Turn last(*sequencer_,
                             communicator_->status_table());  // Another thread's call fails.
}

void Backend::abort() {
  if (owner_.is_this_process()) communicator_->status_table().leave();
}

}  // namespace shardwise::comm
