#include "shardwise/comm/symmetric_heap.h"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <utility>

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/CPUAllocator.h>
#include <c10/util/safe_numerics.h>

#include "shardwise/device/memory.h"

namespace shardwise::comm {
namespace {

void require(bool condition, const auto&... message) {
  if (!condition) throw std::invalid_argument(c10::str(message...));
}

std::size_t bytes_for(at::IntArrayRef shape, at::ScalarType dtype) {
  require(std::ranges::all_of(shape, [](std::int64_t size) { return size >= 0; }),
          "a shape cannot have a negative size, got ", shape);
  require(!c10::isQIntType(dtype), "a heap holds no quantized tensors, got ", dtype);
  std::vector<std::uint64_t> factors(shape.begin(), shape.end());
  factors.push_back(c10::elementSize(dtype));
  std::uint64_t bytes = 0;
  const bool overflows = c10::safe_multiplies_u64(factors.begin(), factors.end(), &bytes);
  constexpr std::size_t kBeyondAnyHost = std::numeric_limits<std::int64_t>::max();
  return overflows ? kBeyondAnyHost : std::min(bytes, kBeyondAnyHost);
}

void copy_alike(const at::Tensor& destination, const at::Tensor& source) {
  require(destination.sizes() == source.sizes() && destination.dtype() == source.dtype(),
          "the destination and the source must have one shape and dtype, got ", destination.sizes(),
          " ", destination.dtype(), " and ", source.sizes(), " ", source.dtype());
  const at::NoGradGuard no_grad;
  destination.copy_(source);
}

// Calls `use(flag, value)` with both as the flag's type.
template <class Use>
auto with_flag(const at::Tensor& flag, std::int64_t value, const Use& use) {
  require(flag.numel() == 1 && (flag.dtype() == at::kLong || flag.dtype() == at::kInt),
          "a flag is one int32 or int64, got ", flag.numel(), " x ", flag.dtype());
  if (flag.dtype() == at::kLong) return use(*flag.mutable_data_ptr<std::int64_t>(), value);
  require(std::in_range<std::int32_t>(value), value, " does not fit a flag of int32");
  return use(*flag.mutable_data_ptr<std::int32_t>(), static_cast<std::int32_t>(value));
}

}  // namespace

c10::Storage storage_in(std::shared_ptr<shm::Segment> segment, std::size_t offset,
                        std::size_t bytes) {
  using Owner = std::shared_ptr<shm::Segment>;
  std::byte* start = segment->data() + offset;
  at::DataPtr data(
      start, new Owner(std::move(segment)), [](void* owner) { delete static_cast<Owner*>(owner); },
      at::kCPU);
  return {c10::Storage::use_byte_size_t(), bytes, std::move(data), c10::GetCPUAllocator(),
          /*resizable=*/false};
}

SymmetricHeap::SymmetricHeap(Group group)
    : group_(std::move(group)), teardown_([this] { close(); }, group_) {
  require(group_.backend() != nullptr, "a heap needs a group on the shardwise backend, got one on ",
          group_.process_group()->getBackendName(), "; use new_group(backend=\"shardwise\")");
  require(group_.shared_memory(at::kCPU) != nullptr,
          "a heap needs ranks on one host, but this group spans ",
          group_.backend()->communicator().members().host_count(), "; make a group for each host");
}

Backend& SymmetricHeap::backend() const {
  const std::scoped_lock lock(mutex_);
  if (is_closed_)
    raise({"this heap is closed, by close() or with its process group; make a new one"});
  return *group_.backend();
}

// `describe()` says what this rank is about to do, or throws std::invalid_argument. Either all
// ranks go on, or none does.
template <class Describe>
void SymmetricHeap::agree(const char* action, const Describe& describe) {
  // A rank's message is one of these codes, and then what it will do or why it cannot.
  enum Code : char { kAccepted, kRefused };
  Backend& own = *group_.backend();
  // If the heap is closed, this raises an error that says more than the group's.
  if (own.communicator().status_table().failure()) backend();
  std::string mine;
  try {
    std::unique_lock lock(mutex_);
    require(!is_closed_, "this heap is closed; make a new one");
    if (!id_) id_ = own.getSequenceNumberForGroup();
    const std::uint64_t id = *id_;
    lock.unlock();
    mine = char{kAccepted} + c10::str(describe(), ") on heap ", id);
  } catch (const std::invalid_argument& error) {
    mine = char{kRefused} + std::string(error.what());
  }
  std::vector<std::string> all;
  const ScopedLabel label(std::string("Heap.") + action);
  own.run(shm::CallKind::kBarrier, {}, {}, [&](Backend::Context context) {
    all = context.communicator.exchange(mine, context.options);
  });

  const shm::Membership& members = group_.backend()->communicator().members();
  std::string calls;
  for (int member = 0; member < members.size(); ++member) {
    const std::string text = all[member].substr(1);
    require(all[member].front() == kAccepted, "on ", members.name_of(member), ", ", text);
    calls += c10::str("\n  ", members.name_of(member), ": ", action, "(", text);
  }
  if (std::ranges::count(all, mine) == members.size()) return;
  raise({"the ranks made different calls on a heap:" + calls +
             "\nEvery rank must allocate and free the same tensors, in one order.",
         Failure::Kind::kMismatch});
}

at::Tensor SymmetricHeap::empty(at::IntArrayRef shape, at::ScalarType dtype) {
  std::size_t bytes = 0;
  agree("empty", [&] {
    bytes = bytes_for(shape, dtype);
    return c10::str(shape, ", ", c10::scalarTypeToTypeMeta(dtype));
  });
  const auto place = [&] {
    const std::scoped_lock lock(mutex_);
    return heap_.allocate(bytes);
  };
  std::optional<shm::Heap::Block> block = place();
  if (!block) {
    std::unique_lock lock(mutex_);
    const std::size_t region = heap_.prepare_to_grow(bytes, group_.size());
    lock.unlock();
    std::shared_ptr<shm::Segment> segment = group_.allocate(region * group_.size());
    lock.lock();
    heap_.grow(std::move(segment), region);
    lock.unlock();
    block = place();
  }
  c10::Storage storage =
      storage_in(block.value().segment, block.value().start_on(group_.rank()), bytes);
  const std::scoped_lock lock(mutex_);
  allocations_.emplace(storage.unsafeGetStorageImpl(),
                       Allocation{next_number_++, storage, block.value()});
  return tensor_over(std::move(storage), shape, dtype);
}

at::Tensor SymmetricHeap::zeros(at::IntArrayRef shape, at::ScalarType dtype) {
  at::Tensor tensor = empty(shape, dtype);
  std::fill_n(static_cast<std::byte*>(tensor.mutable_data_ptr()), tensor.nbytes(), std::byte{});
  barrier();  // Without this, the zeros might overwrite a quicker rank's signal.
  return tensor;
}

void SymmetricHeap::free(const at::Tensor& tensor) {
  agree("free", [&] {
    const Allocation allocation = allocation_of(tensor);
    require(tensor.nbytes() == allocation.block.bytes && tensor.storage_offset() == 0,
            "free takes a whole tensor from the heap, got a view of ", tensor.nbytes(), " of its ",
            allocation.block.bytes, " bytes");
    return c10::str("allocation ", allocation.number, ", of ", allocation.block.bytes, " bytes");
  });
  const std::scoped_lock lock(mutex_);
  if (const auto freed = allocations_.extract(tensor.storage().unsafeGetStorageImpl())) {
    heap_.release(freed.mapped().block);
  }
}

void SymmetricHeap::barrier() {
  backend();
  group_.barrier();
}

SymmetricHeap::Allocation SymmetricHeap::allocation_of(const at::Tensor& tensor) const {
  backend();
  const std::scoped_lock lock(mutex_);
  const bool is_plain = tensor.has_storage() && !tensor.key_set().has_any(c10::python_ks);
  const auto found =
      allocations_.find(is_plain ? tensor.storage().unsafeGetStorageImpl() : nullptr);
  require(found != allocations_.end(), "this tensor of shape ", tensor.sizes(),
          " is not from this heap's empty(), or has already been freed");
  require(tensor.storage().data() == found->second.block.on(group_.rank()).data(),
          "this tensor has been moved out of the heap, as share_memory_() does");
  return found->second;
}

at::Tensor SymmetricHeap::peer(const at::Tensor& tensor, int rank) const {
  const shm::Heap::Block block = allocation_of(tensor).block;
  group_.backend()->communicator().members().check_member(rank, "the peer");
  at::Tensor view = tensor_over(rank == group_.rank()
                                    ? tensor.storage()
                                    : storage_in(block.segment, block.start_on(rank), block.bytes),
                                {0}, tensor.scalar_type());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

void SymmetricHeap::put(const at::Tensor& destination, const at::Tensor& source, int rank) const {
  copy_alike(peer(destination, rank), source);
}

void SymmetricHeap::get(const at::Tensor& destination, const at::Tensor& source, int rank) const {
  copy_alike(destination, peer(source, rank));
}

void SymmetricHeap::signal(const at::Tensor& flag, std::int64_t value, int rank,
                           shm::SignalOp op) const {
  with_flag(peer(flag, rank), value, [&](auto& theirs, auto narrow) {
    shm::signal(group_.backend()->communicator().status_table(), rank, theirs, narrow, op);
  });
}

std::int64_t SymmetricHeap::wait(const at::Tensor& flag, std::int64_t value,
                                 shm::Comparison comparison,
                                 std::optional<shm::Duration> timeout) const {
  allocation_of(flag);
  require(timeout.value_or(shm::Duration{}) >= shm::Duration{}, "a timeout cannot be negative");
  return with_flag(flag, value, [&](auto& mine, auto narrow) -> std::int64_t {
    return shm::wait(group_.backend()->communicator().status_table(), mine, comparison, narrow,
                     timeout.value_or(group_.backend()->timeout()));
  });
}

shm::Heap::Statistics SymmetricHeap::statistics() const {
  const std::scoped_lock lock(mutex_);
  return heap_.statistics();
}

void SymmetricHeap::close() {
  std::unique_lock lock(mutex_);
  is_closed_ = true;
  heap_ = {};
  const auto dropped = std::exchange(allocations_, {});
  lock.unlock();  // Freeing a storage may free a Python object, and so run any code.
}

}  // namespace shardwise::comm
