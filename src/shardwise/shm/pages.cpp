#include "shardwise/shm/pages.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>

#include "shardwise/shm/file.h"

namespace shardwise::shm {
namespace {

constexpr int kCollapse = 25;  // This is MADV_COLLAPSE, which older C libraries do not name.

void take_pages(const FileRange& range) {
  checked(TEMP_FAILURE_RETRY(fallocate(range.file, 0, static_cast<off_t>(range.offset),
                                       static_cast<off_t>(range.bytes))),
          "take the pages of shared memory");
}

// If the kernel cannot do this, the range gets small pages.
void ask_for_huge_pages(const FileRange& range) {
  const std::size_t first = round_up(range.offset, kHugePage);
  const std::size_t end = round_down(range.offset + range.bytes, kHugePage);
  if (first >= end) return;
  // A huge page can only replace small ones, and only within the file's size.
  for (std::size_t page = first; page < end; page += kHugePage) {
    take_pages({range.file, page + kHugePage - kPage, kPage});
  }
  std::byte* pages = map_pages({range.file, first, end - first});
  madvise(pages, end - first, kCollapse);
  munmap(pages, end - first);
}

}  // namespace

std::byte* map_pages(const FileRange& range) {
  const auto mapped = [&](void* address) {
    if (address == MAP_FAILED)
      checked(-1, "map " + describe_bytes(range.bytes) + " of shared memory");
    return static_cast<std::byte*>(address);
  };
  const std::size_t bytes = round_up(range.bytes, kPage);
  std::byte* room =
      mapped(mmap(nullptr, bytes + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  const std::size_t gap = (range.offset - reinterpret_cast<std::uintptr_t>(room)) % kHugePage;
  munmap(room, gap);
  munmap(room + gap + bytes, kHugePage - gap);
  return mapped(mmap(room + gap, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, range.file,
                     static_cast<off_t>(range.offset)));
}

void commit(const FileRange& range, std::size_t start, std::size_t bytes) {
  const auto boundary = [&](std::size_t place) {
    if (place == 0) return range.offset;
    return std::min(round_up(range.offset + place, kHugePage), range.offset + range.bytes);
  };
  // The pages are taken in steps, since a signal undoes a whole call.
  constexpr std::size_t kStep = 8 * kHugePage;
  const std::size_t end = boundary(start + bytes);
  for (std::size_t next = boundary(start); next < end;) {
    const FileRange step{range.file, next, std::min(round_up(next + 1, kStep), end) - next};
    ask_for_huge_pages(step);
    take_pages(step);
    next += step.bytes;
  }
}

void commit_share(const FileRange& range, int share, int shares) {
  const std::size_t bytes = round_up(range.bytes, shares) / shares;
  commit(range, share * bytes, bytes);
}

void decommit(const FileRange& range) {
  checked(fallocate(range.file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                    static_cast<off_t>(range.offset), static_cast<off_t>(range.bytes)),
          "free shared memory");
}

}  // namespace shardwise::shm
