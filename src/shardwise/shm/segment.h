#pragma once

#include <cstddef>

#include "shardwise/shm/file.h"

namespace shardwise::shm {

// Creates zeroed memory that has no name: it is gone when its last mapping is, even after a kill.
File create_memory_file(std::size_t bytes);

// One process's mapping of a memory file. It stays valid after the file is closed.
class Segment {
 public:
  Segment(const File& file, std::size_t bytes);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }

 private:
  std::byte* data_ = nullptr;
  std::size_t size_;
};

}  // namespace shardwise::shm
