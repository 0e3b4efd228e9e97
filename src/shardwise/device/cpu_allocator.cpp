#include "shardwise/device/cpu_allocator.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <iterator>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include <c10/core/CPUAllocator.h>

#include "shardwise/shm/bytes.h"
#include "shardwise/shm/free_list.h"

namespace shardwise {
namespace {

using shm::kHugePage;
using shm::kPage;
using shm::round_up;

constexpr std::size_t kSmallestBlock = std::size_t{128} << 10U;
// The C library would return a freed block of this size. We let the kernel take it if it runs
// short.
constexpr std::size_t kReclaimableBlock = std::size_t{32} << 20U;
// The heap keeps a sixteenth more than the most that was ever in use.
constexpr std::size_t kSlackDivisor = 16;
constexpr std::size_t kAddressSpace = std::size_t{1} << 40U;

// One range of addresses, of which a growing prefix is usable.
class Heap {
 public:
  Heap() {
    // Under a limit on address space, the reservation would use up what the program needs.
    rlimit limit{};
    if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY) return;
    void* reserved =
        mmap(nullptr, kAddressSpace + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (reserved == MAP_FAILED) return;
    const auto address = reinterpret_cast<std::uintptr_t>(reserved);
    base_ = static_cast<std::byte*>(reserved) + (round_up(address, kHugePage) - address);
    madvise(base_, kAddressSpace, MADV_HUGEPAGE);
    // The top is then the largest range, so a block goes there only if it fits in no hole.
    free_.give(0, kAddressSpace);
  }

  bool holds(const void* block) const {
    return base_ != nullptr && block >= base_ && block < base_ + kAddressSpace;
  }

  // Returns null if the kernel refuses.
  void* allocate(std::size_t bytes) {
    if (base_ == nullptr || bytes > kAddressSpace) return nullptr;
    const std::size_t size = round_up(bytes, kPage);
    const std::scoped_lock lock(mutex);
    const auto offset = free_.take(size);
    if (!offset) return nullptr;
    if (!grow_to(*offset + size)) {
      free_.give(*offset, size);
      return nullptr;
    }
    sizes_.emplace(*offset, size);
    used_ += size;
    most_used_ = std::max(most_used_, used_);
    // Holes that are too small for a block would otherwise make the process larger than it need be.
    if (mark_resident(*offset, size)) shrink_to(most_resident());
    return base_ + *offset;
  }

  void release(void* block) {
    const auto offset = static_cast<std::size_t>(static_cast<std::byte*>(block) - base_);
    const std::scoped_lock lock(mutex);
    const std::size_t size = sizes_.extract(offset).mapped();
    if (size >= kReclaimableBlock) {
      const std::size_t first = round_up(offset, kHugePage);  // Part of a huge page would split it.
      madvise(base_ + first, (offset + size - first) / kHugePage * kHugePage, MADV_FREE);
    }
    free_.give(offset, size);
    used_ -= size;
  }

  void trim() {
    const std::scoped_lock lock(mutex);
    for (const auto& [offset, size] : free_.ranges()) madvise(base_ + offset, size, MADV_DONTNEED);
    shrink_to(0);
    most_used_ = used_;
    loan_ = {};
  }

  void lend(std::size_t bytes) {
    const std::scoped_lock lock(mutex);
    loan_.bytes += bytes;
    const std::size_t due = loan_.bytes - std::min(loan_.bytes, loan_.pages.size() * kHugePage);
    std::ranges::copy(shrink_to(resident_ - std::min(resident_, due)),
                      std::back_inserter(loan_.pages));
  }

  void take_back() {
    const std::scoped_lock lock(mutex);
    for (const std::size_t page : std::exchange(loan_, {}).pages) {
      if (resident_ >= most_resident()) break;
      // One that is resident again may be in use.
      if (mark_resident(page * kHugePage, kHugePage)) base_[page * kHugePage] = std::byte{};
    }
  }

  std::mutex mutex;

 private:
  std::size_t most_resident() const { return most_used_ + (most_used_ / kSlackDivisor); }

  bool grow_to(std::size_t end) {
    if (end <= usable_) return true;
    const std::size_t size = round_up(end, kHugePage) - usable_;
    if (mprotect(base_ + usable_, size, PROT_READ | PROT_WRITE) != 0) return false;
    usable_ += size;
    is_resident_.resize(usable_ / kHugePage);
    return true;
  }

  // Returns whether any page of the range was not resident before.
  bool mark_resident(std::size_t offset, std::size_t size) {
    const std::size_t before = resident_;
    for (std::size_t page = offset / kHugePage; page * kHugePage < offset + size; ++page) {
      if (!is_resident_[page]) resident_ += kHugePage;
      is_resident_[page] = true;
    }
    return resident_ > before;
  }

  // Gives back free huge pages, from the top down, and returns them.
  std::vector<std::size_t> shrink_to(std::size_t limit) {
    std::vector<std::size_t> given;
    const auto& holes = free_.ranges();
    for (auto hole = holes.rbegin(); hole != holes.rend() && resident_ > limit; ++hole) {
      const std::size_t first = round_up(hole->first, kHugePage) / kHugePage;
      const std::size_t end = std::min(hole->first + hole->second, usable_) / kHugePage;
      const std::size_t before = resident_;
      std::size_t page = end;
      while (page > first && resident_ > limit) {
        if (!is_resident_[--page]) continue;
        is_resident_[page] = false;
        resident_ -= kHugePage;
        given.push_back(page);
      }
      if (resident_ < before) {
        madvise(base_ + (page * kHugePage), (end - page) * kHugePage, MADV_DONTNEED);
      }
    }
    return given;
  }

  struct Loan {
    std::size_t bytes = 0;           // This much has been asked for.
    std::vector<std::size_t> pages;  // These have been given for it.
  };

  std::byte* base_ = nullptr;
  std::size_t usable_ = 0;
  std::size_t used_ = 0;
  std::size_t most_used_ = 0;
  std::size_t resident_ = 0;
  std::vector<bool> is_resident_;  // This has a flag for each huge page.
  Loan loan_;
  shm::FreeList free_;
  std::unordered_map<std::size_t, std::size_t> sizes_;
};

Heap& heap() {
  static Heap& heap = *new Heap;  // Never destroyed: tensors may outlive the statics.
  return heap;
}

// Small blocks go to torch's allocator, and so do those that the heap cannot serve, for its error.
class CachingAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    void* block = bytes < kSmallestBlock ? nullptr : heap().allocate(bytes);
    if (block == nullptr) {
      block = c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
    } else {
      c10::profiledCPUMemoryReporter().New(block, bytes);
    }
    return {block, block, release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  static void release(void* block) {
    if (heap().holds(block)) {
      c10::profiledCPUMemoryReporter().Delete(block);
      heap().release(block);
    } else {
      c10::GetDefaultCPUAllocator()->raw_deallocate(block);
    }
  }
};

bool is_caching() { return dynamic_cast<CachingAllocator*>(c10::GetCPUAllocator()) != nullptr; }

}  // namespace

void empty_cpu_cache() {
  if (is_caching()) heap().trim();
}

void lend_cpu_cache(std::size_t bytes) {
  if (is_caching()) heap().lend(bytes);
}

void take_back_cpu_cache() {
  if (is_caching()) heap().take_back();
}

void cache_cpu_memory() {
  static std::once_flag once;
  std::call_once(once, [] {
    const char* setting = std::getenv("SHARDWISE_CPU_CACHE");
    if (setting != nullptr && std::string_view(setting) == "0") return;
    if (c10::GetCPUAllocator() != c10::GetDefaultCPUAllocator()) return;
    // A forked child, such as a data loader's, must not inherit the lock in another thread's hands.
    const auto unlock = [] { heap().mutex.unlock(); };
    pthread_atfork([] { heap().mutex.lock(); }, unlock, unlock);
    c10::SetCPUAllocator(new CachingAllocator);
  });
}

}  // namespace shardwise
