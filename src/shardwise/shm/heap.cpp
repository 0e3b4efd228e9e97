#include "shardwise/shm/heap.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace shardwise::shm {
namespace {

// Regions double between these sizes, so that small blocks make few segments and waste little.
constexpr std::size_t kSmallestRegion = kMiB;
constexpr std::size_t kLargestSharedRegion = 32 * kMiB;

// Blocks share no cache line, or a signal would disturb its neighbours.
std::size_t footprint(std::size_t bytes) {
  return round_up(std::max<std::size_t>(bytes, 1), kCacheLine);
}

}  // namespace

std::optional<Heap::Block> Heap::allocate(std::size_t bytes) {
  for (Arena& arena : arenas_) {
    const auto offset = arena.free.take(footprint(bytes));
    if (!offset) continue;
    ++statistics_.allocations;
    statistics_.allocated_bytes += bytes;
    statistics_.peak_allocated_bytes =
        std::max(statistics_.peak_allocated_bytes, statistics_.allocated_bytes);
    return Block{arena.segment, arena.region_bytes, *offset, bytes};
  }
  return std::nullopt;
}

std::size_t Heap::prepare_to_grow(std::size_t bytes, int members) {
  // The unused segments were too small, and their memory may be what the new one needs.
  arenas_.remove_if([](const Arena& arena) {
    return arena.free.free_before(arena.region_bytes) == arena.region_bytes;
  });
  const std::size_t usual =
      std::clamp(statistics().reserved_bytes, kSmallestRegion, kLargestSharedRegion);
  const std::size_t largest = std::numeric_limits<std::size_t>::max() / members;
  return std::min(round_up(std::max(footprint(bytes), usual), kPage), largest);
}

void Heap::grow(std::shared_ptr<Segment> segment, std::size_t region_bytes) {
  arenas_.push_back({std::move(segment), region_bytes});
  arenas_.back().free.give(0, region_bytes);
}

void Heap::release(const Block& block) {
  const auto arena = std::ranges::find(arenas_, block.segment, &Arena::segment);
  arena->free.give(block.offset, footprint(block.bytes));
  --statistics_.allocations;
  statistics_.allocated_bytes -= block.bytes;
}

Heap::Statistics Heap::statistics() const {
  Statistics statistics = statistics_;
  for (const Arena& arena : arenas_) statistics.reserved_bytes += arena.region_bytes;
  statistics.segments = arenas_.size();
  return statistics;
}

}  // namespace shardwise::shm
