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
  return map(FileRange{file.get(), 0, static_cast<std::size_t>(facts_of(file.get()).st_size)});
}

std::shared_ptr<Segment> Segment::map(const FileRange& range) {
  // The inode number of a memory file has 32 bits.
  const std::uint64_t id = (range.offset / kPage << 32U) + facts_of(range.file).st_ino + 1;
  const std::scoped_lock lock(mappings().mutex);
  std::shared_ptr<Segment> segment = mappings().by_id[id].lock();
  if (!segment) {
    segment.reset(new Segment(range, id));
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

Segment::Segment(const FileRange& range, std::uint64_t id)
    : data_(map_pages(range)), size_(range.bytes), id_(id) {
  madvise(data_, size_, MADV_HUGEPAGE);  // This serves memory that is not committed beforehand.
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
