#pragma once

#include <cstddef>

#include "shardwise/recovery/arena.h"

namespace shardwise::recovery {

// What the first phase of an update leaves for the second. It takes memory only from `write` until
// `clear`. It is not mapped, so no stray pointer can reach it.
class RedoLog {
 public:
  RedoLog() = default;
  RedoLog(Arena& arena, std::size_t capacity);

  void write(std::size_t offset, shm::Input bytes);
  // After `clear` this reads zeros.
  void read(std::size_t offset, shm::Output bytes) const;
  void clear();

 private:
  shm::FileRange range_;
  std::size_t committed_ = 0;
};

}  // namespace shardwise::recovery
