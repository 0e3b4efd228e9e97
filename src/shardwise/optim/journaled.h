#pragma once

// An update that a kill may cut short has two *phases*. The first changes the optimizer's state and
// no weight, so a successor can compute the same gradients again and finish it. The second changes
// the weights and needs no gradient. So the gradients need not outlive the rank.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include <ATen/core/Tensor.h>

#include "shardwise/recovery/journal.h"

namespace shardwise::optim {

// The pieces of a tensor's shard, which the journal must guard.
std::span<const recovery::Journal::Piece> pieces_of(const recovery::Journal& journal,
                                                    const at::Tensor& tensor);

// Calls `visit(writer, index)` for each index below `count`, on the journal's writers.
void share_among_writers(const recovery::Journal& journal, std::size_t count,
                         const std::function<void(int, std::size_t)>& visit);

// Copies `values` to the pieces of `tensor`'s shard that this step has not changed yet.
void copy_once(recovery::Journal& journal, const at::Tensor& tensor, const at::Tensor& values);

}  // namespace shardwise::optim
