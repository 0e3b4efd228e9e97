#pragma once

#include <exception>
#include <vector>

#include <ATen/core/ivalue.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

namespace shardwise::comm {

// The handle for one collective of the shardwise backend.
class Work final : public c10d::Work {
 public:
  Work(int rank, c10d::OpType type, std::vector<at::Tensor> outputs);

  void complete(const std::exception_ptr& error);

  std::vector<at::Tensor> result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  void settle(c10::ivalue::Future& future, const std::exception_ptr& error) const;

  std::vector<at::Tensor> outputs_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;  // Made on request: most callers never ask.
  bool is_settled_ = false;
};

}  // namespace shardwise::comm
