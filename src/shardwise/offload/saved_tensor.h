#pragma once

#include <optional>
#include <string>

#include <ATen/core/Tensor.h>

#include "shardwise/offload/offloader.h"

namespace shardwise::offload {

// Autograd's check that a saved tensor has not been changed in place, which it leaves out for a
// tensor that went through a hook.
class VersionCheck {
 public:
  explicit VersionCheck(const at::Tensor& tensor);
  void verify() const;

 private:
  c10::VariableVersion version_;
  std::uint32_t expected_;
  // These are kept only to word the error.
  std::string type_;
  c10::DimVector sizes_;
  std::string origin_;
  std::uint32_t output_number_;
};

// What autograd keeps in place of a tensor.
class SavedTensor {
 public:
  // This form keeps the tensor in memory.
  explicit SavedTensor(const at::Tensor& tensor);
  // `handle` is on `offloadable_storage(tensor)`.
  SavedTensor(const at::Tensor& tensor, Offloader::Handle handle);

  // The tensor, with its own strides and version, and no history.
  at::Tensor unpack() const;

 private:
  VersionCheck check_;
  at::Tensor tensor_;  // The tensor has an empty storage if there is a handle.
  std::optional<Offloader::Handle> handle_;
};

// Returns the storage of a plain tensor, or of a DTensor's shard. It is null for a parameter or a
// view of one, for memory that is not torch's to free, such as a pooled weight's, and for every
// other kind of tensor.
c10::Storage offloadable_storage(const at::Tensor& tensor);

// Whether `tensor` is, or is a view of, a result of an op that autograd has recorded.
bool is_computed(const at::Tensor& tensor);

}  // namespace shardwise::offload
