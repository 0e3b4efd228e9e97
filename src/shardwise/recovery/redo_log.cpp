#include "shardwise/recovery/redo_log.h"

#include "shardwise/shm/file.h"

namespace shardwise::recovery {

RedoLog::RedoLog(Arena& arena, std::size_t capacity)
    : range_(arena.in_file(arena.reserve(capacity))) {}

void RedoLog::write(std::size_t offset, shm::Input bytes) {
  const std::size_t end = offset + bytes.size();
  if (end > range_.bytes) raise({"the redo log is full"});
  if (end > committed_) {
    shm::commit(range_, committed_, end - committed_);
    committed_ = end;
  }
  shm::checked(shm::write_at(range_.file, range_.offset + offset, bytes), "write the redo log");
}

void RedoLog::read(std::size_t offset, shm::Output bytes) const {
  const ssize_t count = shm::read_at(range_.file, range_.offset + offset, bytes);
  if (shm::checked(count, "read the redo log") < std::ssize(bytes))
    raise({"the redo log ends early"});
}

void RedoLog::clear() {
  shm::decommit(range_);
  committed_ = 0;
}

}  // namespace shardwise::recovery
