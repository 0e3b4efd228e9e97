#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <optional>

#include "shardwise/shm/free_list.h"
#include "shardwise/shm/segment.h"

namespace shardwise::shm {

// The *symmetric heap*: blocks of which each member has a copy, and can reach everyone's. It grows
// by whole segments, each with a region for every member, so a block never moves.
//
// This class only does the accounting, which stays equal on all members as long as they make the
// same calls.
class Heap {
 public:
  struct Block {
    std::shared_ptr<Segment> segment;  // Keeps the block valid memory, whatever the heap does.
    std::size_t region_bytes;
    std::size_t offset;
    std::size_t bytes;

    std::size_t start_on(int member) const { return (member * region_bytes) + offset; }
    Output on(int member) const { return {segment->data() + start_on(member), bytes}; }
  };

  // The bytes are those of one member.
  struct Statistics {
    std::size_t allocations = 0;
    std::size_t allocated_bytes = 0;
    std::size_t peak_allocated_bytes = 0;
    std::size_t reserved_bytes = 0;
    std::size_t segments = 0;
  };

  // Returns nothing if the heap must grow first.
  std::optional<Block> allocate(std::size_t bytes);
  // Call this only once no member uses the block any more.
  void release(const Block& block);

  // Drops unused segments, and returns the size of the regions in one with room for `bytes`.
  std::size_t prepare_to_grow(std::size_t bytes, int members);
  void grow(std::shared_ptr<Segment> segment, std::size_t region_bytes);

  Statistics statistics() const;

 private:
  struct Arena {
    std::shared_ptr<Segment> segment;
    std::size_t region_bytes;
    FreeList free{};
  };

  std::list<Arena> arenas_;
  Statistics statistics_;
};

}  // namespace shardwise::shm
