#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "shardwise/shm/bytes.h"
#include "shardwise/shm/file.h"
#include "shardwise/shm/pages.h"

namespace shardwise::shm {

// Creates zeroed memory that has no name: it is gone when its last mapping is, even after a kill.
File create_memory_file(std::size_t bytes);

// A process's mapping of a memory file. It stays valid after the file is closed.
class Segment {
 public:
  // Threads that act as ranks get one and the same mapping, as ThreadSanitizer needs.
  static std::shared_ptr<Segment> map(const File& file);
  // Maps a range of whole pages, which may overlap no other that is mapped.
  static std::shared_ptr<Segment> map(const FileRange& range);
  // The segment in which all of `bytes` lie, if any. Whoever owns the bytes keeps it alive.
  static const Segment* containing(Input bytes);

  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }
  // The id is the same in every process of the host, and never 0.
  std::uint64_t id() const { return id_; }

  // The memory as an array of a type whose initial state is all zeros.
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data_);
  }

 private:
  Segment(const FileRange& range, std::uint64_t id);

  std::byte* data_;
  std::size_t size_;
  std::uint64_t id_;
};

}  // namespace shardwise::shm
