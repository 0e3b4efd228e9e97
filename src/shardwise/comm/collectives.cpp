#include "shardwise/comm/collectives.h"

#include <algorithm>
#include <type_traits>

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <c10/util/SmallVector.h>
#include <c10/util/accumulate.h>

#include "shardwise/comm/flat.h"
#include "shardwise/device/memory.h"

namespace shardwise::comm::on_tensors {
namespace {

kernels::Reduction reduction_of(const at::Tensor& tensor, Op op) {
  const auto dtype = loop_dtype(c10::toRealValueType(tensor.scalar_type()));
  const bool is_additive = op.kind == kernels::ReduceOp::kSum || op.kind == kernels::ReduceOp::kAvg;
  TORCH_CHECK_VALUE(dtype && (is_additive || !tensor.is_complex()),
                    "the shardwise backend cannot reduce ", tensor.scalar_type(), " tensors with ",
                    name_of(op.kind), "; convert them to float32");
  TORCH_CHECK_VALUE(op.factor == 1 || is_floating(*dtype), "PREMUL_SUM is not defined for ",
                    name_of(*dtype), "; convert the tensor to a floating-point dtype");
  check_reducible(*dtype, op.kind);
  return {.dtype = *dtype, .op = op.kind, .divisor = op.divisor};
}

bool is_root_of(Context context, int root) {
  context.communicator.members().check_member(root, "the root");
  return context.communicator.rank() == root;
}

// `Bytes` is shm::Input or shm::Output.
template <class Bytes>
class FlatParts {
 public:
  FlatParts() = default;

  // `like` is a tensor on the other side of the call.
  FlatParts(Context context, const Parts& parts, const at::Tensor& like) {
    const int ranks = context.communicator.size();
    TORCH_CHECK_VALUE(!parts.is_list || std::ssize(parts.tensors) == ranks,
                      "expected one tensor for each of ", ranks, " ranks, got ",
                      parts.tensors.size());
    for (const at::Tensor& tensor : parts.tensors) {
      TORCH_CHECK_TYPE(tensor.dtype() == like.dtype(),
                       "inputs and outputs must have one dtype, got ", like.dtype(), " and ",
                       tensor.dtype());
      if constexpr (std::is_same_v<Bytes, shm::Input>) {
        bytes_.push_back(flats_.emplace_back(tensor, Flat::kRead, context.is_dry_run).input());
      } else {
        bytes_.push_back(flats_.emplace_back(tensor, Flat::kWritten, context.is_dry_run).output());
      }
    }
    if (!parts.is_list) cut(parts.tensors.front(), parts.splits, ranks);
  }

  std::span<const Bytes> bytes() const { return bytes_; }

  void write_back() const {
    for (const Flat& flat : flats_) flat.write_back();
  }

 private:
  void cut(const at::Tensor& whole, at::IntArrayRef splits, int ranks) {
    const std::int64_t rows = whole.dim() == 0 ? 1 : whole.size(0);
    if (!splits.empty()) {
      TORCH_CHECK_VALUE(std::ssize(splits) == ranks && std::ranges::min(splits) >= 0 &&
                            c10::sum_integers(splits) == rows,
                        "the split sizes must be ", ranks, " counts that add up to the tensor's ",
                        rows, " rows, got ", splits);
    }
    Bytes rest = bytes_.pop_back_val();
    const std::size_t share = rest.size() / ranks;
    const std::size_t row = rows == 0 ? 0 : rest.size() / rows;
    for (int member = 0; member < ranks; ++member) {
      bytes_.push_back(rest.first(splits.empty() ? share : splits[member] * row));
      rest = rest.subspan(bytes_.back().size());
    }
  }

  c10::SmallVector<Flat, 1> flats_;
  c10::SmallVector<Bytes, 8> bytes_;
};

// `whole` as the parts of all ranks, of which this rank's is the size of `part`.
template <class Bytes>
FlatParts<Bytes> around(Context context, const Parts& whole, const at::Tensor& part) {
  const transport::Communicator& group = context.communicator;
  if (!whole.is_list || std::ssize(whole.tensors) == group.size()) {
    const std::int64_t expected = part.numel() * (whole.is_list ? 1 : group.size());
    const std::int64_t found = whole.tensors[whole.is_list ? group.rank() : 0].numel();
    TORCH_CHECK_VALUE(found == expected, "this rank's part has ", part.numel(), " elements, so ",
                      whole.is_list ? "its entry in the list" : "the whole tensor", " needs ",
                      expected, ", but it has ", found);
  }
  return {context, whole, part};
}

// Each rank gathers the entries of all, and adds them up in rank order.
void all_reduce_sparse(Context context, const at::Tensor& tensor, Op op) {
  TORCH_CHECK_VALUE(op.kind == kernels::ReduceOp::kSum && op.factor == 1,
                    "sparse tensors take SUM only, got ", name_of(op.kind));
  if (context.is_dry_run) return;
  const shm::CallOptions options{
      c10::str("a sparse tensor of shape ", tensor.sizes(), " ", context.options.label),
      context.options.timeout};
  const Context labelled{context.communicator, options};
  const at::Tensor mine = tensor.coalesce();
  const at::Tensor counts = at::empty({context.communicator.size()}, at::kLong);
  all_gather(labelled, Parts::of(counts), at::tensor({mine._nnz()}));
  const at::IntArrayRef splits(counts.const_data_ptr<std::int64_t>(), counts.numel());

  const auto gather_rows = [&](const at::Tensor& rows) {
    std::vector<std::int64_t> shape = rows.sizes().vec();
    shape[0] = c10::sum_integers(splits);
    at::Tensor all = at::empty(shape, rows.options());
    all_gather(labelled, {all.split_with_sizes(splits)}, rows);
    return all;
  };
  const at::Tensor indices = gather_rows(mine._indices().t()).t();
  const at::Tensor values = gather_rows(mine._values());
  tensor.copy_(
      at::_sparse_coo_tensor_unsafe(indices, values, tensor.sizes(), tensor.options()).coalesce());
}

}  // namespace

void barrier(Context context) {
  if (!context.is_dry_run) context.communicator.barrier(context.options);
}

void broadcast(Context context, const at::Tensor& tensor, int root) {
  const bool is_root = is_root_of(context, root);
  const Flat flat(tensor, is_root ? Flat::kRead : Flat::kWritten, context.is_dry_run);
  if (context.is_dry_run) return;
  // The root's tensor is only read, since it may be one that refuses writers.
  const shm::Output bytes =
      is_root ? shm::Output(const_cast<std::byte*>(flat.input().data()), flat.input().size())
              : flat.output();
  context.communicator.broadcast(bytes, flat.dtype(), root, context.options);
  flat.write_back();
}

void reduce(Context context, const at::Tensor& tensor, Op op, int root) {
  const at::AutoDispatchBelowADInplaceOrView untracked;
  const kernels::Reduction reduction = reduction_of(tensor, op);
  const bool is_root = is_root_of(context, root);
  const at::Tensor scaled = op.factor == 1 || context.is_dry_run ? tensor : tensor.mul(op.factor);
  const Flat flat(scaled, is_root ? Flat::kUpdated : Flat::kRead, context.is_dry_run);
  if (context.is_dry_run) return;
  context.communicator.reduce(flat.output(), reduction, root, context.options);
  flat.write_back();
  if (is_root && op.factor != 1) tensor.copy_(scaled);
}

void all_reduce(Context context, const at::Tensor& tensor, Op op) {
  const at::AutoDispatchBelowADInplaceOrView untracked;
  if (tensor.is_sparse()) {
    all_reduce_sparse(context, tensor, op);
    return;
  }
  const kernels::Reduction reduction = reduction_of(tensor, op);
  if (op.factor != 1 && !context.is_dry_run) tensor.mul_(op.factor);
  const Flat flat(tensor, Flat::kUpdated, context.is_dry_run);
  if (context.is_dry_run) return;
  context.communicator.all_reduce(flat.output(), reduction, context.options);
  flat.write_back();
}

void gather(Context context, const Parts& whole, const at::Tensor& part, int root) {
  const Flat input(part, Flat::kRead, context.is_dry_run);
  const auto outputs = is_root_of(context, root) ? around<shm::Output>(context, whole, part)
                                                 : FlatParts<shm::Output>();
  if (context.is_dry_run) return;
  context.communicator.gather(outputs.bytes(), input.input(), input.dtype(), root, context.options);
  outputs.write_back();
}

void scatter(Context context, const at::Tensor& part, const Parts& whole, int root) {
  const Flat output(part, Flat::kWritten, context.is_dry_run);
  const auto inputs = is_root_of(context, root) ? around<shm::Input>(context, whole, part)
                                                : FlatParts<shm::Input>();
  if (context.is_dry_run) return;
  context.communicator.scatter(output.output(), inputs.bytes(), output.dtype(), root,
                               context.options);
  output.write_back();
}

void all_gather(Context context, const Parts& whole, const at::Tensor& part) {
  const Flat input(part, Flat::kRead, context.is_dry_run);
  const auto outputs = around<shm::Output>(context, whole, part);
  if (context.is_dry_run) return;
  context.communicator.all_gather(outputs.bytes(), input.input(), input.dtype(), context.options);
  outputs.write_back();
}

void reduce_scatter(Context context, const at::Tensor& part, const Parts& whole, Op op) {
  const kernels::Reduction reduction = reduction_of(part, op);
  if (op.factor != 1 && !context.is_dry_run) {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    Parts scaled = whole;
    for (at::Tensor& tensor : scaled.tensors) tensor = tensor.mul(op.factor);
    reduce_scatter(context, part, scaled, {op.kind, 1, op.divisor});
    return;
  }
  const Flat output(part, Flat::kWritten, context.is_dry_run);
  const auto inputs = around<shm::Input>(context, whole, part);
  if (context.is_dry_run) return;
  context.communicator.reduce_scatter(output.output(), inputs.bytes(), reduction, context.options);
  output.write_back();
}

void all_to_all(Context context, const Parts& outputs, const Parts& inputs) {
  const int ranks = context.communicator.size();
  TORCH_CHECK_VALUE(!inputs.tensors.empty(), "expected one tensor for each of ", ranks,
                    " ranks, got none");
  for (const Parts* side : {&inputs, &outputs}) {
    if (side->is_list || !side->splits.empty()) continue;
    const at::IntArrayRef shape = side->tensors.front().sizes();
    TORCH_CHECK_VALUE((shape.empty() ? 1 : shape[0]) % ranks == 0, "the rows of a tensor of shape ",
                      shape, " do not divide among ", ranks, " ranks; give split sizes");
  }
  const at::Tensor& like = inputs.tensors.front();
  const FlatParts<shm::Input> sent(context, inputs, like);
  const FlatParts<shm::Output> received(context, outputs, like);
  if (context.is_dry_run) return;
  context.communicator.all_to_all(received.bytes(), sent.bytes(), wire_dtype(like),
                                  context.options);
  received.write_back();
}

}  // namespace shardwise::comm::on_tensors
