#pragma once

// The launcher holds each rank's memory files, so that they outlive the rank. It owns the
// descriptors, and this folder only borrows them.

#include <cstddef>

#include "shardwise/shm/bytes.h"

namespace shardwise::recovery {

// A process writes these without mapping them, so that no stray pointer can reach them.
void write_at(int file, std::size_t offset, shm::Input bytes);
// Returns false if the file ends before `bytes` are full.
[[nodiscard]] bool read_at(int file, std::size_t offset, shm::Output bytes);

}  // namespace shardwise::recovery
