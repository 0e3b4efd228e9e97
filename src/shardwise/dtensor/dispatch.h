#pragma once

// DTensors are dispatched below autograd, by one boxed kernel on each op's Python key. A call that
// has no DTensor, or that a dispatch mode must see first, goes to the kernel that was there before.

#include <ATen/core/operator_name.h>

namespace shardwise::dtensor {

// Takes over all ATen ops. Creating the first DTensor does this.
void intercept_aten();

// Takes over one more op, such as a custom one. Doing so twice is harmless.
void intercept(const c10::OperatorName& name);

// While it lives, this thread's next call on DTensors runs even if a dispatch mode is active: for a
// call that the mode has seen and handed back.
class PastDispatchModes {
 public:
  PastDispatchModes();
  PastDispatchModes(const PastDispatchModes&) = delete;
  PastDispatchModes& operator=(const PastDispatchModes&) = delete;
  ~PastDispatchModes();
};

}  // namespace shardwise::dtensor
