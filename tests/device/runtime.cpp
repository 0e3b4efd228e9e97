#include "runtime.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace simulated {
namespace {

using Clock = std::chrono::steady_clock;

constexpr c10::DeviceIndex kDevices = 2;
constexpr auto kDelay = std::chrono::milliseconds(3);
constexpr auto kNames = std::to_array({"compute", "side", "collectives"});

class Worker {
 public:
  Worker() {
    std::thread([this] { serve(); }).detach();
  }

  void push(std::function<void()> task) {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    ++pushed_;
    changed_.notify_all();
  }

  std::uint64_t pushed() {
    const std::scoped_lock lock(mutex_);
    return pushed_;
  }

  bool is_done(std::uint64_t count) {
    const std::scoped_lock lock(mutex_);
    return done_ >= count;
  }

  void wait_until_done(std::uint64_t count) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return done_ >= count; });
  }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return !tasks_.empty(); });
      const std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
      lock.lock();
      ++done_;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  std::uint64_t pushed_ = 0;
  std::uint64_t done_ = 0;
};

Worker& worker_of(c10::StreamId stream) {
  static auto& workers = *new std::array<Worker, 2>;
  return workers.at(stream - 1);
}

// Any float reads it as NaN before and after its use. Host views keep it mapped, but not valid.
using Block = std::shared_ptr<std::vector<std::byte>>;
constexpr std::byte kPoison{0xFF};

struct State {
  std::mutex mutex;
  std::map<std::string, int> waits;
  std::string ignored_wait;
  MemoryUse memory;
  std::set<const void*> pinned;
  std::map<const void*, Block> blocks;  // By the address on the device.
};

State& state() {
  static State& state = *new State;
  return state;
}

thread_local c10::StreamId current = 0;
thread_local c10::DeviceIndex current_device = 0;

struct Event {
  c10::StreamId stream = 0;
  std::uint64_t position = 0;
  std::shared_ptr<Clock::time_point> reached{};  // Only in a timed event.

  void wait() const {
    if (stream != 0) worker_of(stream).wait_until_done(position);
  }
};

Event end_of(c10::Stream stream) {
  return {stream.id(), stream.id() == 0 ? 0 : worker_of(stream.id()).pushed()};
}

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {kType, current_device}; }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < kDevices, "there is no device ", device);
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }

  c10::Stream getStream(c10::Device device) const override { return on(device, current_stream()); }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return on(device, stream_of(StreamId::kCompute));
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return getStreamFromGlobalPool(device, /*is_high_priority=*/false);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return on(device, stream_of(StreamId::kSide));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return on(stream.device(),
              stream_of(static_cast<StreamId>(std::exchange(current, stream.id()))));
  }
  void synchronizeStream(const c10::Stream& stream) const override { wait_on_host(stream); }
  void synchronizeDevice(c10::DeviceIndex) const override {
    RECORD_USER_SCOPE("simDeviceSynchronize");
    synchronize();
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag flag) const override {
    std::shared_ptr<Clock::time_point> reached;
    if (flag == c10::EventFlag::BACKEND_DEFAULT) {
      reached = std::make_shared<Clock::time_point>();
      const auto stamp = [reached] { *reached = Clock::now(); };
      stream.id() == 0 ? stamp() : worker_of(stream.id()).push(stamp);
    }
    if (*event == nullptr) *event = new Event;
    *static_cast<Event*>(*event) = end_of(stream);
    static_cast<Event*>(*event)->reached = std::move(reached);
  }
  bool queryEvent(void* event) const override {
    const Event& asked = *static_cast<Event*>(event);
    return asked.stream == 0 || worker_of(asked.stream).is_done(asked.position);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    const auto time = [&](void* event) {
      const auto& reached = static_cast<Event*>(event)->reached;
      TORCH_CHECK(reached && queryEvent(event), "an event is not timed, or not reached");
      return *reached;
    };
    return std::chrono::duration<double, std::milli>(time(end) - time(start)).count();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void synchronizeEvent(void* event) const override {
    RECORD_USER_SCOPE("simEventSynchronize");
    static_cast<Event*>(event)->wait();
  }
  void block(void* event, const c10::Stream& stream) const override {
    const Event awaited = *static_cast<Event*>(event);
    const std::string name = std::string(kNames.at(stream.id())) + "<-" + kNames.at(awaited.stream);
    {
      const std::scoped_lock lock(state().mutex);
      ++state().waits[name];
      if (name == state().ignored_wait) return;
    }
    stream.id() == 0 ? awaited.wait() : worker_of(stream.id()).push([awaited] { awaited.wait(); });
  }

 private:
  static c10::Stream on(c10::Device device, c10::Stream stream) {
    return c10::Stream(c10::Stream::UNSAFE, device.has_index() ? device : stream.device(),
                       stream.id());
  }
};

// No process has addresses with this bit, so the host faults on a device pointer.
constexpr std::uintptr_t kDeviceBit = std::uintptr_t{1} << 55U;

void* flip(const void* pointer) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(pointer) ^ kDeviceBit);
}

class DeviceAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    const auto block =
        std::make_shared<Block::element_type>(std::max<std::size_t>(bytes, 1), kPoison);
    void* address = flip(block->data());
    const std::scoped_lock lock(state().mutex);
    state().blocks[address] = block;
    MemoryUse& use = state().memory;
    use.now += std::ssize(*block);
    use.peak = std::max(use.peak, use.now);
    return {address, address, release, {kType, current_device}};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    std::memcpy(flip(to), flip(from), bytes);
  }

 private:
  static void release(void* address) {
    const std::scoped_lock lock(state().mutex);
    const Block block = state().blocks.extract(address).mapped();
    state().memory.now -= std::ssize(*block);
    std::ranges::fill(*block, kPoison);
  }
};

class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    auto* data = new std::byte[bytes];
    const std::scoped_lock lock(state().mutex);
    state().pinned.insert(data);
    return {data, data, release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void release(void* data) {
    const std::scoped_lock lock(state().mutex);
    state().pinned.erase(data);
    delete[] static_cast<std::byte*>(data);
  }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  // PyTorch's FSDP frees and allocates its weights this way, and needs no values kept.
  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t bytes) const override {
    storage.set_data_ptr_noswap(storage.allocator()->allocate(bytes));
    storage.set_nbytes(bytes);
  }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }
};

}  // namespace

void register_runtime() {
  c10::impl::registerDeviceGuard(kType, new Guard);
  c10::SetAllocator(kType, new DeviceAllocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

c10::Stream stream_of(StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, {kType, current_device}, static_cast<c10::StreamId>(id));
}

c10::Stream current_stream() { return stream_of(static_cast<StreamId>(current)); }

void enqueue(c10::Stream stream, std::function<void()> task) {
  if (stream.id() == 0) {
    task();
    return;
  }
  // Each stream at a pace of its own, so that neither is in time for the other by chance.
  worker_of(stream.id())
      .push([task = std::move(task), delay = kDelay * (stream.id() == 1 ? 4 : 1)] {
        std::this_thread::sleep_for(delay);
        task();
      });
}

void synchronize() {
  for (const c10::StreamId stream : {1, 2})
    worker_of(stream).wait_until_done(worker_of(stream).pushed());
}

void wait_on_host(c10::Stream stream) {
  RECORD_USER_SCOPE("simStreamSynchronize");
  end_of(stream).wait();
}

std::map<std::string, int> count_waits() {
  const std::scoped_lock lock(state().mutex);
  return std::exchange(state().waits, {});
}

void ignore_waits(std::string name) {
  const std::scoped_lock lock(state().mutex);
  state().ignored_wait = std::move(name);
}

bool is_pinned(const void* storage) {
  const std::scoped_lock lock(state().mutex);
  return state().pinned.contains(storage);
}

at::Tensor host_view(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  const auto options = at::TensorOptions(tensor.scalar_type());
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), options);
  const Block block = [&, address = tensor.const_data_ptr()] {
    const std::scoped_lock lock(state().mutex);
    return std::prev(state().blocks.upper_bound(address))->second;
  }();
  return at::from_blob(
      flip(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(), [block](void*) {}, options);
}

MemoryUse memory_use(bool resets_peak) {
  const std::scoped_lock lock(state().mutex);
  if (resets_peak) state().memory.peak = state().memory.now;
  return state().memory;
}

}  // namespace simulated
