#pragma once

// What one stage passes to another, as flat tensors that any backend can carry.

#include <cstdint>
#include <span>
#include <vector>

#include <ATen/core/Tensor.h>

#include "shardwise/dtensor/device_mesh.h"

namespace shardwise::pipeline {

// Each may be plain, a DTensor, or undefined.
using Tensors = std::vector<at::Tensor>;

struct Packet {
  std::vector<std::int64_t> description;  // Shapes, dtypes, layouts, and who needs a gradient.
  Tensors payloads;                       // The bytes of each local tensor that has any.
};

// A DTensor must be on other dimensions of the mesh
// that `pipeline_mesh` is a slice of, and arrives on the same dimensions through the receiver.
Packet pack(const Tensors& tensors, const DeviceMesh& pipeline_mesh);

// Uninitialised tensors, and the payloads through which to fill them.
struct ReceiveBuffers {
  Tensors tensors;
  Tensors payloads;
};
ReceiveBuffers make_receive_buffers(std::span<const std::int64_t> description,
                                    const DeviceMesh& pipeline_mesh);

}  // namespace shardwise::pipeline
