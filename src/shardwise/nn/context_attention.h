#pragma once

#include <cstdint>

#include "shardwise/dtensor/device_mesh.h"
#include "shardwise/nn/tiles.h"

namespace shardwise::nn {

enum class ContextMethod : std::uint8_t {
  kAuto,     // Ulysses where the key heads divide evenly among the ranks, and else the ring.
  kUlysses,  // All-to-all: each rank gets the whole sequence for some of the heads.
  kRing,     // Each rank keeps its positions for all heads, and the keys go round.
};

// Self-attention, with the work spread over the 1-D mesh `submesh`. The inputs are DTensors in any
// layout, or plain, as [samples, heads, positions, features]; heads that are split along other mesh
// dimensions stay so. The result has its positions in a zigzag over the submesh. Collective.
at::Tensor context_attention(Qkv inputs, const Mask& mask, const Scoring& scoring,
                             const DeviceMesh& submesh, ContextMethod method);

}  // namespace shardwise::nn
