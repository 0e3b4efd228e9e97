#include "shardwise/dtensor/pool.h"

#include <memory>
#include <utility>

#include <c10/core/CPUAllocator.h>

#include "shardwise/comm/symmetric_heap.h"
#include "shardwise/device/memory.h"
#include "shardwise/dtensor/impl.h"

namespace shardwise::dtensor {
namespace {

constexpr std::size_t kAlignment = 64;

// Takes every tensor on `storage` out of the pool, with the values that it has now.
void move_to_private_memory(const c10::Storage& storage) {
  storage.set_data_ptr_noswap(c10::GetCPUAllocator()->clone(storage.data(), storage.nbytes()));
}

void forbid_writes(const c10::Storage& storage) {
  storage.unsafeGetStorageImpl()->set_throw_on_mutable_data_ptr();
}

thread_local recovery::Arena* arena_for_pools = nullptr;

// The pool lies in the file of the group's first rank. Each rank takes a share of its pages.
std::shared_ptr<shm::Segment> allocate_in(recovery::Arena& arena, const comm::Group& group,
                                          std::size_t bytes) {
  using Range = recovery::Arena::Range;
  arena.check_room_for(bytes);
  const Range own = group.rank() == 0 ? arena.reserve(bytes) : Range{};
  const std::vector<std::string> offers =
      group.exchange({reinterpret_cast<const char*>(&own), sizeof own});
  const auto range = shm::read_as<Range>(std::as_bytes(std::span(offers.front())));
  arena.commit_share(range, group.rank(), group.size());
  group.barrier();
  return arena.map(range);
}

}  // namespace

PoolsInArena::PoolsInArena(recovery::Arena& arena) { arena_for_pools = &arena; }

PoolsInArena::~PoolsInArena() { arena_for_pools = nullptr; }

std::vector<Pooled> Pooled::create(const comm::Group& group, std::span<const at::Tensor> dtensors,
                                   std::span<const Shape> shapes) {
  const auto bytes_of = [&](std::size_t i) -> std::size_t {
    return c10::multiply_integers(shapes[i]) * dtensors[i].element_size();
  };
  std::vector<std::size_t> offsets{0};
  for (std::size_t i = 0; i < dtensors.size(); ++i) {
    offsets.push_back(offsets.back() + shm::round_up(bytes_of(i), kAlignment));
  }
  const auto segment = arena_for_pools != nullptr
                           ? allocate_in(*arena_for_pools, group, offsets.back())
                           : group.allocate(offsets.back());

  std::vector<Pooled> places(dtensors.size());
  for (std::size_t i = 0; i < dtensors.size(); ++i) {
    const at::Tensor& tensor = dtensors[i];
    const at::Tensor& local = contents_of(tensor).local;
    const std::int64_t rows = shapes[i][0];
    const std::size_t row_bytes = rows == 0 ? 0 : bytes_of(i) / rows;
    const std::size_t start = chunk(rows, group.size(), group.rank()).start * row_bytes;

    Pooled& place = places[i];
    place.segment_ = segment;
    place.whole_offset_ = offsets[i];
    place.own_offset_ = offsets[i] + start;
    place.shape_ = tensor.sizes().vec();
    place.own_rows_ = tensor_over(place.storage_at(place.own_offset_, local.nbytes()),
                                  local.sizes(), local.scalar_type());
    place.renew_whole(bytes_of(i));
    place.hold(tensor);
  }
  return places;
}

bool Pooled::fits(const at::Tensor& dtensor) const {
  const bool is_misplaced =
      arena_for_pools != nullptr && !arena_for_pools->holds({segment_->data(), segment_->size()});
  return !is_misplaced && dtensor.sizes().equals(shape_) && dtensor.dtype() == own_rows_.dtype();
}

void Pooled::hold(const at::Tensor& dtensor) {
  at::Tensor& local = impl_of(dtensor)->mutable_contents().local;
  if (local.is_alias_of(own_rows_) && local.is_contiguous()) return;
  if (own_rows_.storage().use_count() > 1 && own_rows_.numel() > 0) {
    move_to_private_memory(own_rows_.storage());
    own_rows_ =
        tensor_over(storage_at(own_offset_, local.nbytes()), local.sizes(), local.scalar_type());
  }
  const at::AutoDispatchBelowADInplaceOrView untracked;
  if (arena_for_pools == nullptr) own_rows_.copy_(local);
  local = own_rows_.tensor_data();
}

void Pooled::allow_writable_pointers() {
  if (std::exchange(is_guarded_, false)) renew_whole(whole_.nbytes());
}

void Pooled::release_readers() {
  if (whole_.nbytes() == 0) return;
  move_to_private_memory(whole_);
  renew_whole(whole_.nbytes());
}

// A storage spans no more than its tensor: saving a shard must not save the pool.
c10::Storage Pooled::storage_at(std::size_t offset, std::size_t bytes) const {
  return comm::storage_in(segment_, offset, bytes);
}

void Pooled::renew_whole(std::size_t bytes) {
  whole_ = storage_at(whole_offset_, bytes);
  if (bytes > 0 && is_guarded_) forbid_writes(whole_);
}

bool is_refused_write(std::string_view message) {
  const c10::Storage probe(c10::Storage::use_byte_size_t(), 1, c10::GetCPUAllocator());
  forbid_writes(probe);
  try {
    probe.mutable_data();
  } catch (const c10::Error& refusal) {
    return message.starts_with(refusal.msg());
  }
  return false;
}

Window::Window(std::vector<comm::Group> groups, std::string purpose)
    : groups_(std::move(groups)), purpose_(std::move(purpose)) {
  fence("the start of ");
}

void Window::close() const { fence("the end of "); }

void Window::fence(const char* side) const {
  const comm::ScopedLabel label(side + purpose_);
  for (const comm::Group& group : groups_) group.barrier();
}

}  // namespace shardwise::dtensor
