#include "shardwise/comm/collectives.h"

#include <vector>

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/SmallVector.h>

#include "shardwise/device/memory.h"

namespace shardwise::comm::on_host {
namespace {

// Complex numbers travel as pairs of reals, and dtypes that the loops do not know as bytes.
kernels::DType wire_dtype(const at::Tensor& tensor) {
  return loop_dtype(c10::toRealValueType(tensor.scalar_type())).value_or(kernels::DType::kUInt8);
}

kernels::Reduction reduction_of(const at::Tensor& tensor, kernels::ReduceOp op, double divisor) {
  const bool is_additive = op == kernels::ReduceOp::kSum || op == kernels::ReduceOp::kAvg;
  TORCH_CHECK_VALUE(loop_dtype(c10::toRealValueType(tensor.scalar_type())) &&
                        (is_additive || !tensor.is_complex()),
                    "the shardwise backend cannot reduce ", tensor.scalar_type(), " tensors with ",
                    name_of(op), "; convert them to float32");
  return {.dtype = wire_dtype(tensor), .op = op, .divisor = divisor};
}

// A tensor as contiguous elements: its own memory if it can be, or else a copy.
class Flat {
 public:
  explicit Flat(const at::Tensor& tensor) : tensor_(tensor), flat_(tensor) {
    TORCH_CHECK_VALUE(tensor.is_cpu() && tensor.layout() == at::kStrided,
                      "the shardwise backend takes dense CPU tensors, got a ", tensor.layout(),
                      " tensor on ", tensor.device());
    if (!tensor.is_contiguous() || tensor.is_conj() || tensor.is_neg()) {
      const at::AutoDispatchBelowADInplaceOrView untracked;
      flat_ = tensor.resolve_conj().resolve_neg().contiguous();
    }
  }

  shm::Input input() const {
    return {static_cast<const std::byte*>(flat_.const_data_ptr()), count()};
  }
  shm::Output output() const {
    return {static_cast<std::byte*>(flat_.mutable_data_ptr()), count()};
  }

  void write_back() const {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    if (!flat_.is_same(tensor_)) tensor_.copy_(flat_);
  }

 private:
  std::size_t count() const { return flat_.nbytes() / size_of(wire_dtype(flat_)); }

  at::Tensor tensor_;
  at::Tensor flat_;
};

// The elements that each rank has in `whole`, checked against this rank's `part`.
template <class Part>
c10::SmallVector<Part, 8> divide(const shm::Communicator& communicator, at::TensorList whole,
                                 const at::Tensor& part, const std::vector<Flat>& flats,
                                 Part (Flat::*elements)() const) {
  const int size = communicator.size();
  const bool is_list = std::ssize(whole) == size;
  TORCH_CHECK_VALUE(is_list || whole.size() == 1, "expected one tensor for each of ", size,
                    " ranks, got ", whole.size());
  for (const at::Tensor& tensor : whole) {
    TORCH_CHECK_TYPE(tensor.dtype() == part.dtype(), "inputs and outputs must have one dtype, got ",
                     part.dtype(), " and ", tensor.dtype());
  }
  const std::int64_t expected = part.numel() * (is_list ? 1 : size);
  const std::int64_t found = whole[is_list ? communicator.rank() : 0].numel();
  TORCH_CHECK_VALUE(found == expected, "this rank's part has ", part.numel(), " elements, so ",
                    is_list ? "its entry in the list" : "the whole tensor", " needs ", expected,
                    ", but it has ", found);

  c10::SmallVector<Part, 8> parts;
  for (int member = 0; member < size; ++member) {
    const Part all = (flats[is_list ? member : 0].*elements)();
    parts.push_back(is_list ? all : Part{all.data + (member * part.nbytes()), all.count / size});
  }
  return parts;
}

}  // namespace

void broadcast(Context context, const at::Tensor& tensor, int root) {
  const Flat flat(tensor);
  context.communicator.broadcast(flat.output(), wire_dtype(tensor), root, context.options);
  if (context.communicator.rank() != root) flat.write_back();
}

void all_reduce(Context context, const at::Tensor& tensor, kernels::ReduceOp op) {
  const Flat flat(tensor);
  context.communicator.all_reduce(flat.output(), reduction_of(tensor, op, 1), context.options);
  flat.write_back();
}

void all_gather(Context context, at::TensorList whole, const at::Tensor& part) {
  const Flat input(part);
  const std::vector<Flat> outputs(whole.begin(), whole.end());
  const auto parts = divide(context.communicator, whole, part, outputs, &Flat::output);
  context.communicator.all_gather(parts, input.input().data, wire_dtype(part), context.options);
  for (const Flat& output : outputs) output.write_back();
}

void reduce_scatter(Context context, const at::Tensor& part, at::TensorList whole,
                    kernels::ReduceOp op, double divisor) {
  const Flat output(part);
  const std::vector<Flat> inputs(whole.begin(), whole.end());
  const auto parts = divide(context.communicator, whole, part, inputs, &Flat::input);
  context.communicator.reduce_scatter(output.output().data, parts, reduction_of(part, op, divisor),
                                      context.options);
  output.write_back();
}

}  // namespace shardwise::comm::on_host
