#include "shardwise/checkpoint/kept_tensors.h"

#include <algorithm>
#include <functional>
#include <unordered_set>

#include <ATen/Parallel.h>

#include "shardwise/comm/symmetric_heap.h"
#include "shardwise/device/cpu_allocator.h"
#include "shardwise/dtensor/impl.h"

namespace shardwise::checkpoint {
namespace {

constexpr std::int64_t kPiecesForThread = 64;

shm::Output memory_of(const c10::Storage& storage) {
  return {static_cast<std::byte*>(storage.mutable_data()), storage.nbytes()};
}

}  // namespace

void keep_in(recovery::Arena& arena, std::span<const at::Tensor> tensors,
             const std::vector<bool>& has_values) {
  struct Move {
    c10::Storage storage;
    std::size_t offset;
    bool has_values;
  };
  std::vector<Move> moves;
  std::unordered_set<const c10::StorageImpl*> seen;
  std::size_t total = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const c10::Storage& storage = dtensor::local_of(tensors[i]).storage();
    const bool is_new = seen.insert(storage.unsafeGetStorageImpl()).second;
    if (!is_new || storage.nbytes() == 0 || arena.holds(memory_of(storage))) continue;
    TORCH_INTERNAL_ASSERT(shm::Segment::containing(memory_of(storage)) == nullptr,
                          "other ranks would go on reading a pool that this shard has left");
    moves.push_back({storage, total, has_values[i]});
    total += shm::round_up(storage.nbytes(), shm::kCacheLine);
  }
  // Values that move free as much as they take, so only the rest needs room.
  std::size_t growth = 0;
  for (const Move& move : moves) growth += move.has_values ? 0 : move.storage.nbytes();
  arena.check_room_for(growth);
  const recovery::Arena::Range range = arena.reserve(total);
  const auto segment = arena.map(range);
  for (const auto& [storage, offset, is_copied] : moves) {
    const std::size_t bytes = storage.nbytes();
    arena.commit(range, offset, bytes);
    if (is_copied) shm::copy(segment->data() + offset, memory_of(storage));
    storage.set_data_ptr_noswap(
        std::move(comm::storage_in(segment, offset, bytes).mutable_data_ptr()));
    if (is_copied) lend_cpu_cache(bytes);
  }
  empty_cpu_cache();
}

std::unique_ptr<recovery::Journal> journal_for(recovery::Arena& arena,
                                               std::span<const at::Tensor> tensors) {
  std::vector<shm::Output> regions;
  std::unordered_set<const c10::StorageImpl*> seen;
  for (const at::Tensor& tensor : tensors) {
    const c10::Storage& storage = dtensor::local_of(tensor).storage();
    if (storage.nbytes() == 0 || !seen.insert(storage.unsafeGetStorageImpl()).second) continue;
    TORCH_CHECK_VALUE(arena.holds(regions.emplace_back(memory_of(storage))), "a tensor of shape ",
                      tensor.sizes(),
                      " has left the memory that outlives its rank; pass --max-restarts=0 to train "
                      "without recovery");
  }
  return std::make_unique<recovery::Journal>(arena, regions, at::get_num_threads());
}

void seal(recovery::Journal& journal) {
  const auto pieces = journal.pieces();
  at::parallel_for(0, std::ssize(pieces), kPiecesForThread,
                   [&](std::int64_t first, std::int64_t last) {
                     for (const auto& piece : pieces.subspan(first, last - first))
                       journal.seal(piece);
                   });
}

bool is_intact(const recovery::Journal& journal) {
  const auto pieces = journal.pieces();
  const auto count_damaged = [&](std::int64_t first, std::int64_t last, std::int64_t before) {
    return before + std::ranges::count_if(pieces.subspan(first, last - first),
                                          [&](const auto& one) { return !journal.is_intact(one); });
  };
  return at::parallel_reduce(0, std::ssize(pieces), kPiecesForThread, std::int64_t{0},
                             count_damaged, std::plus()) == 0;
}

}  // namespace shardwise::checkpoint
