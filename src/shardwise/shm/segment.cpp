#include "shardwise/shm/segment.h"

#include <sys/mman.h>

#include <string>

namespace shardwise::shm {

File create_memory_file(std::size_t bytes) {
  File file(checked(memfd_create("shardwise", MFD_CLOEXEC), "create shared memory"));
  checked(ftruncate(file.get(), static_cast<off_t>(bytes)),
          "size shared memory to " + std::to_string(bytes) + " bytes");
  return file;
}

Segment::Segment(const File& file, std::size_t bytes) : size_(bytes) {
  if (bytes == 0) return;
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  checked(address == MAP_FAILED ? -1 : 0,
          "map " + std::to_string(bytes) + " bytes of shared memory");
  data_ = static_cast<std::byte*>(address);
  // Only a hint: most systems allow no huge pages for shared memory.
  madvise(data_, bytes, MADV_HUGEPAGE);
}

Segment::~Segment() {
  if (data_ != nullptr) munmap(data_, size_);
}

}  // namespace shardwise::shm
