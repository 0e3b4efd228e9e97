#include "shardwise/checkpoint/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "shardwise/kernels/crc32c.h"
#include "shardwise/shm/bytes.h"

namespace shardwise::checkpoint {

Files::Files(std::filesystem::path folder, std::map<std::string, FileEntry> entries)
    : folder_(std::move(folder)), entries_(std::move(entries)) {}

void Files::check(const std::string& name) {
  if (checked_.contains(name)) return;
  const FileEntry& expected = entries_.at(name);
  const shm::File file = open_file(name);
  struct stat status{};
  if (fstat(file.get(), &status) != 0) throw_system_error(name, errno);
  if (status.st_size != expected.bytes) {
    throw_damage(name, "it has " + std::to_string(status.st_size) + " bytes in place of " +
                           std::to_string(expected.bytes));
  }
  std::vector<std::byte> header(expected.header_bytes);
  if (!read_at(name, 0, header) ||
      std::cmp_not_equal(kernels::crc32c(header), expected.header_crc32c)) {
    throw_damage(name, "the checksum of its header does not match");
  }
  checked_.insert(name);
}

void Files::read(const Blocks& blocks, std::int64_t first, std::span<std::byte> buffer,
                 const std::string& tensor) {
  check(blocks.file);
  bool is_intact = read_at(blocks.file, blocks.offset + (first * blocks.block_bytes), buffer);
  for (std::int64_t start = 0; is_intact && start < std::ssize(buffer);
       start += blocks.block_bytes) {
    const shm::Input block = shm::piece(shm::Input(buffer), start, blocks.block_bytes);
    is_intact = std::cmp_equal(kernels::crc32c(block),
                               blocks.crc32c.at(first + (start / blocks.block_bytes)));
  }
  if (!is_intact) throw_damage(blocks.file, "the checksum of " + tensor + " does not match");
}

shm::File Files::open_file(const std::string& name) const {
  // A link could lead out of the folder, and opening a pipe would wait for its writer.
  const std::filesystem::path path = folder_ / name;
  while (true) {
    shm::File file(open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
    if (file.is_open()) return file;
    if (errno != EINTR) throw_system_error(name, errno);
  }
}

bool Files::read_at(const std::string& name, std::int64_t offset,
                    std::span<std::byte> buffer) const {
  const shm::File file = open_file(name);
  const ssize_t count = shm::read_at(file.get(), offset, buffer);
  if (count < 0) throw_system_error(name, errno);
  return count == std::ssize(buffer);
}

void Files::throw_damage(const std::string& name, const std::string& cause) const {
  throw DamageError((folder_ / name).string() + " is damaged: " + cause);
}

void Files::throw_system_error(const std::string& name, int code) const {
  if (code == ENOENT) throw_damage(name, "it is missing");
  if (code == ELOOP) throw_damage(name, "it is a link, which could lead out of the folder");
  if (code == EIO) throw_damage(name, "the disk cannot read it");
  throw ReadError("cannot read " + (folder_ / name).string() + ": " +
                  std::generic_category().message(code));
}

}  // namespace shardwise::checkpoint
