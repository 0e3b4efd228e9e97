#include "shardwise/comm/backend.h"

#include "shardwise/comm/rendezvous.h"
#include "shardwise/comm/work.h"

namespace shardwise::comm {
namespace {

using on_host::Context;

thread_local std::string current_label;

kernels::ReduceOp loop_op(const c10d::ReduceOp& op) {
  using enum kernels::ReduceOp;
  switch (op.op_) {
    case c10d::ReduceOp::SUM:
      return kSum;
    case c10d::ReduceOp::AVG:
      return kAvg;
    case c10d::ReduceOp::PRODUCT:
      return kProduct;
    case c10d::ReduceOp::MIN:
      return kMin;
    case c10d::ReduceOp::MAX:
      return kMax;
    case c10d::ReduceOp::BAND:
      return kBitAnd;
    case c10d::ReduceOp::BOR:
      return kBitOr;
    case c10d::ReduceOp::BXOR:
      return kBitXor;
    default:
      TORCH_CHECK_VALUE(false, "the shardwise backend has no PREMUL_SUM; multiply, then use SUM");
  }
}

// c10d's lists date from when one process could drive several devices.
template <class T>
const T& only(const std::vector<T>& list) {
  TORCH_CHECK_VALUE(list.size() == 1, "the shardwise backend takes one tensor a call, got ",
                    list.size());
  return list.front();
}

}  // namespace

ScopedLabel::ScopedLabel(std::string label)
    : outer_(std::exchange(current_label, std::move(label))) {}

ScopedLabel::~ScopedLabel() { current_label = std::move(outer_); }

const std::string& ScopedLabel::current() { return current_label; }

Backend::Backend(c10d::Store& store, const shm::Membership& members)
    : c10d::Backend(members.rank, members.size()),
      options_(c10::make_intrusive<Options>(kName, members.timeout)),
      communicator_(rendezvous(store, members)) {
  init();
}

shm::CallOptions Backend::call_options(std::chrono::milliseconds timeout) const {
  return {.label = ScopedLabel::current(),
          .timeout = timeout == c10d::kUnsetTimeout ? options_->timeout : timeout};
}

template <class CallOptions, class Collective>
Backend::WorkPtr Backend::submit(c10d::OpType type, Tensors outputs, const CallOptions& options,
                                 Collective collective) {
  auto work = c10::make_intrusive<Work>(getRank(), type, std::move(outputs));
  if (options.asyncOp) {
    sequencer_.post([this, collective = std::move(collective),
                     call = call_options(options.timeout)] { collective({*communicator_, call}); },
                    [work](const std::exception_ptr& error) { work->complete(error); });
  } else {
    run(collective, options.timeout);
    work->complete(nullptr);
  }
  return work;
}

Backend::WorkPtr Backend::barrier(const c10d::BarrierOptions& options) {
  return submit(c10d::OpType::BARRIER, {}, options,
                [](Context context) { context.communicator.barrier(context.options); });
}

Backend::WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return submit(c10d::OpType::BROADCAST, tensors, options,
                [tensor = only(tensors), root = static_cast<int>(options.rootRank)](
                    Context context) { on_host::broadcast(context, tensor, root); });
}

Backend::WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return submit(c10d::OpType::ALLREDUCE, tensors, options,
                [tensor = only(tensors), op = loop_op(options.reduceOp)](Context context) {
                  on_host::all_reduce(context, tensor, op);
                });
}

Backend::WorkPtr Backend::allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                                    const c10d::AllgatherOptions& options) {
  return submit(c10d::OpType::ALLGATHER, only(outputs), options,
                [whole = only(outputs), part = only(inputs)](Context context) {
                  on_host::all_gather(context, whole, part);
                });
}

Backend::WorkPtr Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                          const c10d::AllgatherOptions& options) {
  return submit(c10d::OpType::_ALLGATHER_BASE, {output}, options,
                [output, input](Context context) { on_host::all_gather(context, output, input); });
}

Backend::WorkPtr Backend::reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                                         const c10d::ReduceScatterOptions& options) {
  return submit(c10d::OpType::REDUCE_SCATTER, outputs, options,
                [part = only(outputs), whole = only(inputs), op = loop_op(options.reduceOp)](
                    Context context) { on_host::reduce_scatter(context, part, whole, op); });
}

Backend::WorkPtr Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                               const c10d::ReduceScatterOptions& options) {
  return submit(c10d::OpType::_REDUCE_SCATTER_BASE, {output}, options,
                [output, input, op = loop_op(options.reduceOp)](Context context) {
                  on_host::reduce_scatter(context, output, input, op);
                });
}

void Backend::shutdown() {
  run([](Context context) { context.communicator.leave(); });
}

void Backend::abort() { communicator_->leave(); }

}  // namespace shardwise::comm
