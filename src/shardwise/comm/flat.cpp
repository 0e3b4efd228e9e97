#include "shardwise/comm/flat.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>

#include "shardwise/device/memory.h"

namespace shardwise::comm {

Flat::Flat(const at::Tensor& tensor, Use use, bool is_dry_run) : flat_(tensor) {
  TORCH_CHECK_VALUE(tensor.is_cpu() && tensor.layout() == at::kStrided,
                    "the shardwise backend takes dense CPU tensors, got a ", tensor.layout(),
                    " tensor on ", tensor.device());
  if (tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg()) return;
  if (use != kRead) {
    TORCH_CHECK_VALUE(at::has_internal_overlap(tensor) != at::MemOverlap::Yes,
                      "a collective cannot write to an expanded tensor, whose elements share "
                      "memory; clone it first");
    destination_ = tensor;
  }
  if (is_dry_run) return;
  const at::AutoDispatchBelowADInplaceOrView untracked;
  flat_ = use == kWritten ? at::empty(tensor.sizes(), tensor.options())
                          : tensor.resolve_conj().resolve_neg().contiguous();
}

kernels::DType wire_dtype(const at::Tensor& tensor) {
  return loop_dtype(c10::toRealValueType(tensor.scalar_type())).value_or(kernels::DType::kUInt8);
}

void Flat::write_back() const {
  if (!destination_.defined()) return;
  const at::AutoDispatchBelowADInplaceOrView untracked;
  destination_.copy_(flat_);
}

}  // namespace shardwise::comm
