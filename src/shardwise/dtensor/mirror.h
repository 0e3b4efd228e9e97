#pragma once

#include <memory>

#include <ATen/core/Tensor.h>

#include "shardwise/dtensor/impl.h"

namespace shardwise::dtensor {

// Some views cannot alias the shards of their base: one row of a tensor that is sharded by rows,
// for one. Such a view aliases a *mirror*, a copy of the base in a layout that allows it. The
// mirror is refreshed before each use and carried back after each write, so that the view behaves
// as an alias, only slowly.
//
// A rank whose shard has the wrong strides for a view makes a mirror too, in the base's own layout.
// Such a mirror never communicates, and other ranks may have none. So whether a tensor has a mirror
// must not decide which collectives run.
struct Mirror {
  // The mirror starts out unfilled. It is dense, with its dimensions in `order`.
  static std::shared_ptr<const Mirror> of(const at::Tensor& base, const Layout& layout,
                                          at::IntArrayRef order);

  // Collective. It first refreshes the mirror that the base aliases, if there is one.
  void refresh() const;
  // The same where the base is known to be up to date.
  void copy_base() const;
  void carry_back() const;

  at::Tensor local;
  Layout layout;
  Contents base;
};

}  // namespace shardwise::dtensor
