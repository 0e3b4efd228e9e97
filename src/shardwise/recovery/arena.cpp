#include "shardwise/recovery/arena.h"

#include <algorithm>
#include <utility>

#include "shardwise/shm/memory_limit.h"

namespace shardwise::recovery {

Arena::Arena(std::vector<int> files, int rank, bool is_inherited)
    : files_(std::move(files)), rank_(rank), is_inherited_(is_inherited) {}

void Arena::check_room_for(std::size_t bytes) const {
  if (!is_inherited_) shm::check_room_for(bytes);
}

Arena::Range Arena::reserve(std::size_t bytes) {
  const std::size_t size = shm::round_up(std::max<std::size_t>(bytes, 1), shm::kPage);
  return {rank_, std::exchange(end_, end_ + size), size};
}

shm::FileRange Arena::in_file(const Range& range) const {
  return {files_[range.owner], range.offset, range.bytes};
}

void Arena::commit(const Range& range, std::size_t start, std::size_t bytes) const {
  if (!is_inherited_) shm::commit(in_file(range), start, bytes);
}

void Arena::commit_share(const Range& range, int share, int shares) const {
  if (!is_inherited_) shm::commit_share(in_file(range), share, shares);
}

std::shared_ptr<shm::Segment> Arena::map(const Range& range) {
  return segments_.emplace_back(shm::Segment::map(in_file(range)));
}

std::shared_ptr<shm::Segment> Arena::allocate(std::size_t bytes) {
  check_room_for(bytes);
  const Range range = reserve(bytes);
  commit(range, 0, range.bytes);
  return map(range);
}

bool Arena::holds(shm::Input bytes) const {
  const shm::Segment* found = shm::Segment::containing(bytes);
  return std::ranges::any_of(segments_, [&](const auto& own) { return own.get() == found; });
}

}  // namespace shardwise::recovery
