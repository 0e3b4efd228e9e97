#include "shardwise/recovery/files.h"

#include "shardwise/shm/file.h"

namespace shardwise::recovery {

void write_at(int file, std::size_t offset, shm::Input bytes) {
  for (std::size_t done = 0; done < bytes.size();) {
    const shm::Input rest = bytes.subspan(done);
    const auto at = static_cast<off_t>(offset + done);
    done += shm::checked(TEMP_FAILURE_RETRY(pwrite(file, rest.data(), rest.size(), at)),
                         "write to shared memory");
  }
}

bool read_at(int file, std::size_t offset, shm::Output bytes) {
  for (std::size_t done = 0; done < bytes.size();) {
    const shm::Output rest = bytes.subspan(done);
    const auto at = static_cast<off_t>(offset + done);
    const ssize_t count = shm::checked(
        TEMP_FAILURE_RETRY(pread(file, rest.data(), rest.size(), at)), "read shared memory");
    if (count == 0) return false;
    done += count;
  }
  return true;
}

}  // namespace shardwise::recovery
