#pragma once

// A *flag* is an integer in a member's part of the symmetric heap. Others change it, and the member
// waits for it. Whoever sees a signal also sees all that its sender wrote before it.

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "shardwise/shm/status_table.h"

namespace shardwise::shm {

enum class SignalOp : std::uint8_t { kSet, kAdd };
enum class Comparison : std::uint8_t { kEq, kNe, kLt, kLe, kGt, kGe };

// These parse "set" or "add", and "eq" to "ge". They throw std::invalid_argument for other names.
SignalOp signal_op_named(std::string_view name);
Comparison comparison_named(std::string_view name);

// `Integer` is std::int32_t or std::int64_t. `flag` is the copy that belongs to `owner`.
template <class Integer>
void signal(StatusTable& status_table, int owner, Integer& flag, Integer value, SignalOp op);

// Returns the value of this member's `flag` that compared true with `value`. After `timeout` it
// raises and the group goes on. The group fails if a member dies or all others have left.
template <class Integer>
Integer wait(StatusTable& status_table, Integer& flag, Comparison comparison, Integer value,
             Duration timeout);

}  // namespace shardwise::shm
