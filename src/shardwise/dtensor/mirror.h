#pragma once

#include <memory>

#include <ATen/core/Tensor.h>

#include "shardwise/dtensor/impl.h"

namespace shardwise::dtensor {

// Some views cannot alias the shards of their base: one row of a tensor that is sharded by rows,
// for one. Such a view aliases a *mirror*, a copy of the base in a layout that allows it. The
// mirror is refreshed before each use and carried back after each write, so that the view behaves
// as an alias, only slowly.
struct Mirror {
  // The mirror starts out unfilled.
  static std::shared_ptr<const Mirror> of(const at::Tensor& base, const Layout& layout);

  // Both are collective.
  void refresh() const;
  void carry_back() const;

  at::Tensor local;
  Layout layout;
  Contents base;  // It may alias a mirror itself.
};

}  // namespace shardwise::dtensor
