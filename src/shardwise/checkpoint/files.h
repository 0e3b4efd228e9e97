#pragma once

// Reads the tensor files of a checkpoint, and checks each byte that it reads against the manifest.
// docs/checkpoints.md has the format.

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "shardwise/shm/file.h"

namespace shardwise::checkpoint {

// The system refuses to read a file, for a reason that does not lie in the checkpoint.
class ReadError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A file is not what was saved.
class DamageError : public ReadError {
 public:
  using ReadError::ReadError;
};

// What the manifest says of a file.
struct FileEntry {
  std::int64_t bytes = 0;
  std::int64_t header_bytes = 0;
  std::int64_t header_crc32c = 0;
};

// Where a piece of a tensor lies. Each block of it has a checksum, and the last may be short.
struct Blocks {
  std::string file;
  std::int64_t offset = 0;
  std::int64_t block_bytes = 1;
  std::vector<std::int64_t> crc32c;
};

// Communicates nothing, and keeps no file open.
class Files {
 public:
  Files(std::filesystem::path folder, std::map<std::string, FileEntry> entries);

  // Checks the size and the header of a file, unless that has been done.
  void check(const std::string& name);

  // Fills `buffer` with blocks from the `first` on. `tensor` is their owner's name, for errors.
  void read(const Blocks& blocks, std::int64_t first, std::span<std::byte> buffer,
            const std::string& tensor);

 private:
  shm::File open_file(const std::string& name) const;
  // Returns whether the file was long enough to fill `buffer`.
  bool read_at(const std::string& name, std::int64_t offset, std::span<std::byte> buffer) const;

  [[noreturn]] void throw_damage(const std::string& name, const std::string& cause) const;
  [[noreturn]] void throw_system_error(const std::string& name, int code) const;

  std::filesystem::path folder_;
  std::map<std::string, FileEntry> entries_;
  std::set<std::string> checked_;
};

}  // namespace shardwise::checkpoint
