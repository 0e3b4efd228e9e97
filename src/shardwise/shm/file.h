#pragma once

#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "shardwise/shm/bytes.h"
#include "shardwise/shm/errors.h"

namespace shardwise::shm {

// Returns the result of a system call, or raises with errno's text.
template <class Result>
Result checked(Result result, const std::string& action) {
  if (result < 0) raise({"could not " + action + ": " + std::generic_category().message(errno)});
  return result;
}

// These are `pread` and `pwrite`, except that only the end of the file cuts them short.
[[nodiscard]] ssize_t read_at(int file, std::size_t offset, Output bytes);
[[nodiscard]] ssize_t write_at(int file, std::size_t offset, Input bytes);

// Owns a file descriptor.
class File {
 public:
  File() = default;
  explicit File(int descriptor) : descriptor_(descriptor) {}
  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~File() {
    if (is_open()) close(descriptor_);
  }

  int get() const { return descriptor_; }
  bool is_open() const { return descriptor_ >= 0; }

 private:
  int descriptor_ = -1;
};

}  // namespace shardwise::shm
