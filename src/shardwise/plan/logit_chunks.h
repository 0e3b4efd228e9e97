#pragma once

#include <cstdint>

namespace shardwise {

// The most logits that a fused head makes at a time. Fewer make the products slower, as each of
// them reads the whole weight and adds to its whole gradient. An accelerator multiplies far faster
// than it does that.
constexpr std::int64_t logits_in_a_chunk(bool is_accelerator) {
  return is_accelerator ? 1U << 29U : 1U << 25U;
}

}  // namespace shardwise
