#pragma once

#include <memory>

#include <ATen/core/Tensor.h>

#include "shardwise/dtensor/impl.h"

namespace shardwise::dtensor {

// Some views cannot alias the shards of their base, such as one row of a tensor that is sharded by
// rows. Such a view aliases a *shadow copy* of the base, in a layout that allows it. The copy is
// refreshed before each use and written back after each write, so that the view behaves as an
// alias, only slowly.
//
// A rank whose shard has the wrong strides for a view makes a shadow copy too, in the base's own
// layout. That one never communicates, and other ranks may have none. So whether a tensor has a
// shadow copy must not decide which collectives run.
struct ShadowCopy {
  // The copy starts out unfilled. It is dense, with its dimensions in `order`.
  static std::shared_ptr<const ShadowCopy> of(const at::Tensor& base, const Layout& layout,
                                              at::IntArrayRef order);

  // Fills the copy from the base, having refreshed the base's own shadow copy if it has one.
  // Collective.
  void refresh() const;
  // Fills the copy from a base that is known to be up to date.
  void copy_base() const;
  void write_back() const;

  at::Tensor local;
  Layout layout;
  Contents base;
};

}  // namespace shardwise::dtensor
