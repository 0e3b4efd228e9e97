#include "shardwise/shm/segment.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <iterator>
#include <map>
#include <mutex>
#include <string>

namespace shardwise::shm {
namespace {

struct Mappings {
  Mappings();

  std::mutex mutex;
  std::map<std::uint64_t, std::weak_ptr<Segment>> by_id;
  std::map<const std::byte*, const Segment*> by_address;
};

Mappings& mappings() {
  static Mappings& mappings = *new Mappings;  // Never destroyed: tensors may outlive the statics.
  return mappings;
}

Mappings::Mappings() {
  const auto unlock = [] { mappings().mutex.unlock(); };
  pthread_atfork([] { mappings().mutex.lock(); }, unlock, unlock);
}

struct stat facts_of(int file) {
  struct stat facts{};
  checked(fstat(file, &facts), "examine shared memory");
  return facts;
}

}  // namespace

File create_memory_file(std::size_t bytes) {
  File file(checked(memfd_create("shardwise", MFD_CLOEXEC), "create shared memory"));
  checked(ftruncate(file.get(), static_cast<off_t>(std::max(bytes, kPage))),
          "size shared memory to " + describe_bytes(bytes));
  return file;
}

std::shared_ptr<Segment> Segment::map(const File& file) {
  return map(file.get(), 0, facts_of(file.get()).st_size);
}

std::shared_ptr<Segment> Segment::map(int file, std::size_t offset, std::size_t bytes) {
  // The inode number of a memory file has 32 bits.
  const std::uint64_t id = (offset / kPage << 32U) + facts_of(file).st_ino + 1;
  const std::scoped_lock lock(mappings().mutex);
  std::shared_ptr<Segment> segment = mappings().by_id[id].lock();
  if (!segment) {
    segment.reset(new Segment(file, offset, bytes, id));
    mappings().by_id[id] = segment;
    mappings().by_address[segment->data()] = segment.get();
  }
  return segment;
}

const Segment* Segment::containing(Input bytes) {
  const std::scoped_lock lock(mappings().mutex);
  const auto after = mappings().by_address.upper_bound(bytes.data());
  if (after == mappings().by_address.begin()) return nullptr;
  const Segment* segment = std::prev(after)->second;
  return bytes.data() + bytes.size() <= segment->data() + segment->size() ? segment : nullptr;
}

Segment::Segment(int file, std::size_t offset, std::size_t bytes, std::uint64_t id)
    : size_(bytes), id_(id) {
  void* address =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, static_cast<off_t>(offset));
  checked(address == MAP_FAILED ? -1 : 0, "map " + describe_bytes(bytes) + " of shared memory");
  data_ = static_cast<std::byte*>(address);
  // This is only a hint, since most systems allow no huge pages for shared memory.
  madvise(data_, bytes, MADV_HUGEPAGE);
}

Segment::~Segment() {
  {
    const std::scoped_lock lock(mappings().mutex);
    mappings().by_address.erase(data_);
    if (mappings().by_id[id_].expired()) mappings().by_id.erase(id_);
  }
  munmap(data_, size_);
}

}  // namespace shardwise::shm
