#include "shardwise/shm/free_list.h"

#include <iterator>

namespace shardwise::shm {

void FreeList::give(std::size_t offset, std::size_t size) {
  if (size == 0) return;
  if (const auto next = size_by_offset_.find(offset + size); next != size_by_offset_.end()) {
    size += next->second;
    erase(next);
  }
  if (const std::size_t before = free_before(offset); before > 0) {
    offset -= before;
    size += before;
    erase(size_by_offset_.find(offset));
  }
  size_by_offset_.emplace(offset, size);
  by_size_.emplace(size, offset);
}

std::optional<std::size_t> FreeList::take(std::size_t size) {
  const auto fit = by_size_.lower_bound({size, 0});
  if (fit == by_size_.end()) return std::nullopt;
  const auto [available, offset] = *fit;
  erase(size_by_offset_.find(offset));
  give(offset + size, available - size);
  return offset;
}

std::size_t FreeList::free_before(std::size_t end) const {
  const auto after = size_by_offset_.lower_bound(end);
  if (after == size_by_offset_.begin()) return 0;
  const auto [offset, size] = *std::prev(after);
  return offset + size == end ? size : 0;
}

void FreeList::erase(Ranges::const_iterator range) {
  by_size_.erase({range->second, range->first});
  size_by_offset_.erase(range);
}

}  // namespace shardwise::shm
