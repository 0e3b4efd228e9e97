#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace shardwise::shm {

// The unused ranges of a heap. Neighbours merge, and a request gets the smallest range that fits.
class FreeList {
 public:
  using Ranges = std::map<std::size_t, std::size_t>;  // Sizes by offset.

  const Ranges& ranges() const { return size_by_offset_; }

  void give(std::size_t offset, std::size_t size);
  // The offset of `size` bytes that are no longer in the list, if there is room.
  std::optional<std::size_t> take(std::size_t size);
  // The size of the free range that ends at `end`, or 0.
  std::size_t free_before(std::size_t end) const;

 private:
  void erase(Ranges::const_iterator range);

  Ranges size_by_offset_;
  std::set<std::pair<std::size_t, std::size_t>> by_size_;  // Size, then offset.
};

}  // namespace shardwise::shm
