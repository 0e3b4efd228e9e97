#include "shardwise/shm/file.h"

namespace shardwise::shm {
namespace {

template <class Byte, class Call>
ssize_t transfer(const Call& call, int file, std::size_t offset, std::span<Byte> bytes) {
  ssize_t done = 0;
  while (done < std::ssize(bytes)) {
    const std::span<Byte> rest = bytes.subspan(done);
    const off_t at = static_cast<off_t>(offset) + done;
    const ssize_t count = TEMP_FAILURE_RETRY(call(file, rest.data(), rest.size(), at));
    if (count < 0) return count;
    if (count == 0) break;
    done += count;
  }
  return done;
}

}  // namespace

ssize_t read_at(int file, std::size_t offset, Output bytes) {
  return transfer(pread, file, offset, bytes);
}

ssize_t write_at(int file, std::size_t offset, Input bytes) {
  return transfer(pwrite, file, offset, bytes);
}

}  // namespace shardwise::shm
