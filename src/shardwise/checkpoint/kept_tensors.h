#pragma once

// Puts CPU tensors into memory that outlives their rank, and checks them there.

#include <memory>
#include <span>
#include <vector>

#include <ATen/core/Tensor.h>

#include "shardwise/recovery/journal.h"

namespace shardwise::checkpoint {

// Moves the storage of each tensor's shard into the arena, unless it is there. One that
// `has_values` takes them along. The others get what the arena holds: zeros, or what a predecessor
// has left.
void keep_in(recovery::Arena& arena, std::span<const at::Tensor> tensors,
             const std::vector<bool>& has_values);

// A journal for tensors that are kept in `arena`, with a writer for each of torch's threads.
std::unique_ptr<recovery::Journal> journal_for(recovery::Arena& arena,
                                               std::span<const at::Tensor> tensors);

void seal(recovery::Journal& journal);
bool is_intact(const recovery::Journal& journal);

}  // namespace shardwise::checkpoint
