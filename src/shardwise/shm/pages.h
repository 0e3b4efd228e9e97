#pragma once

// Most systems give shared memory no huge pages when it is touched, but since Linux 6.1 a process
// can ask for them. They are taken several times as fast as small ones, and spare the TLB.

#include <cstddef>

#include "shardwise/shm/bytes.h"

namespace shardwise::shm {

// Part of a memory file, from the start of a page on.
struct FileRange {
  int file = -1;
  std::size_t offset = 0;
  std::size_t bytes = 0;
};

// Maps the range at an address where its huge pages can stay whole. `munmap` undoes that.
std::byte* map_pages(const FileRange& range);

// Takes the pages of part of a range, zeroed, and huge if there are any. The part's ends move up to
// the next huge page, so parts that meet split none between them.
void commit(const FileRange& range, std::size_t start, std::size_t bytes);
// Takes one of so many equal parts.
void commit_share(const FileRange& range, int share, int shares);

// Gives the pages back. The range then reads as zeros.
void decommit(const FileRange& range);

}  // namespace shardwise::shm
