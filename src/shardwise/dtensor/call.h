#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/SmallVector.h>

#include "shardwise/dtensor/impl.h"

namespace shardwise::dtensor {

// A tensor among the arguments of a call, or in a list that is.
struct Operand {
  static constexpr int kNotInList = -1;

  at::Tensor tensor;
  const Contents* contents = nullptr;  // Null for a plain tensor.
  int argument = 0;
  int item = kNotInList;
  bool is_written = false;

  const at::Tensor& local() const { return contents != nullptr ? contents->local : tensor; }
  const Layout& layout() const;
};

// One invocation of an op: its arguments are on top of a stack, where its results go.
class Call {
 public:
  Call(const c10::OperatorHandle& op, torch::jit::Stack& stack);

  const c10::OperatorHandle& op() const { return op_; }
  const c10::FunctionSchema& schema() const { return schema_; }
  torch::jit::Stack& stack() const { return stack_; }
  std::span<const Operand> operands() const { return operands_; }
  const at::Tensor& self() const { return operands_.front().tensor; }

  bool has_splits() const;

  std::span<c10::IValue> arguments() const;
  // Returns None if the op has no argument of this name.
  const c10::IValue& argument(std::string_view name) const;
  // The op must have an argument of this name.
  void set_argument(std::string_view name, c10::IValue value) const;
  // An argument that names one dimension of `self`, made non-negative.
  std::int64_t dim(std::string_view name = "dim") const;

  // Puts `tensor` in the place of `operand` on the stack. The caller's lists stay as they are.
  void replace(const Operand& operand, at::Tensor tensor);
  // Takes the arguments off the stack and leaves `results`.
  void finish(std::vector<c10::IValue> results) const;
  // Call this only once the op has run on the stack.
  std::span<c10::IValue> results() const;

 private:
  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  torch::jit::Stack& stack_;
  c10::SmallVector<Operand, 4> operands_;
  int last_copied_list_ = -1;
};

// "aten::add.Tensor"
std::string name_of(const c10::OperatorHandle& op);

bool is_written(const c10::Argument& argument);

}  // namespace shardwise::dtensor
