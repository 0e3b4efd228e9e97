#pragma once

#include <cstddef>

namespace shardwise::kernels {

// Does nothing if `to` is `from`. Otherwise the two do not overlap.
struct Copy {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  std::size_t bytes = 0;
};

// Makes the three copies in this order, but a cache line of each at a time, so that the others go
// on while one waits for a far core. A later one may write where an earlier one reads, at the same
// offsets.
void copy_together(Copy first, Copy second = {}, Copy third = {});

// Copies with stores that go past the caches, which saves reading the destination first. It is
// faster only for a destination that would not have stayed in them.
void copy_uncached(Copy copy);

}  // namespace shardwise::kernels
