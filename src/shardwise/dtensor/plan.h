#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "shardwise/dtensor/call.h"
#include "shardwise/dtensor/rules/rules.h"
#include "shardwise/dtensor/views.h"

namespace shardwise::dtensor {

// How a call runs on local tensors. It holds no tensor and no mesh, and is the same on every rank.
struct Plan {
  // This marks an index of a foreach op that has only plain tensors.
  static constexpr int kNoMesh = -1;

  struct Input {
    Layout layout;
    int mesh_operand = kNoMesh;  // The DTensor operand whose mesh it is on.
    // Set if the operand is dense. Some kernels rely on that unchecked, so the local tensor is made
    // dense too, in the same order.
    std::optional<Shape> memory_order{};
  };

  struct Output {
    Layout layout;
    int mesh_operand = kNoMesh;
    // All ranks must agree on a result's strides, though their shards' differ. So a view's are
    // planned exactly, with its offset counted from the base's, and another result's by their
    // order. With neither, every rank gives the kernel the same strides and keeps those it returns.
    std::optional<Geometry> view{};
    std::optional<Shape> memory_order{};
  };

  std::vector<Input> inputs;  // There is one for each operand.
  // For each tensor that the op returns, the last standing for any further ones.
  std::vector<Output> outputs;
  // The global shape of the result, if the op takes it as an argument, and which that is.
  std::optional<Shape> size;
  int size_argument = 0;
  // The op is given an offset into the storage of its first operand.
  bool takes_offset = false;
  std::string rule;  // This is the rule as text, or empty if the op runs whole.
  // The op makes a view that cannot alias its base's shards.
  bool needs_shadow = false;
  ViewTest can_view = nullptr;
  // The kernel chooses the strides of the results, so it must get exactly the operands' own.
  bool keeps_strides = false;
  // No rule applies, and shards are gathered.
  bool is_fallback = false;
};

// Plans come from this thread's bounded cache, by op, layouts, geometry and all arguments but
// Scalars and floats. The address of `strategy` stands for the op, so it must be that op's alone
// and never be freed.
std::shared_ptr<const Plan> plan_for(const Call& call, const OpStrategy& strategy);

}  // namespace shardwise::dtensor
