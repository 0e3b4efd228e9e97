#pragma once

// DTensors are dispatched below autograd, by one boxed kernel on each op's Python key. A call that
// has no DTensor, or that a dispatch mode must see first, goes to the kernel that was there before.

#include <string_view>

#include <ATen/core/operator_name.h>

#include "shardwise/dtensor/rules/rules.h"

namespace shardwise::dtensor {

// Takes over all of ATen's ops and Shardwise's own. Creating the first DTensor does this.
void intercept_builtin_ops();

// Takes over one more op, such as a custom one. Doing so twice is harmless.
void intercept(const c10::OperatorName& name);

// From now on `rule` serves the op, whatever did before.
void register_rule(const c10::OperatorName& name, RuleFunction rule);
// This form takes the notation of layout/notation.h, and checks it against the op's schema.
void register_rule(const c10::OperatorName& name, std::string_view notation);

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
