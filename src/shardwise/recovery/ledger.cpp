#include "shardwise/recovery/ledger.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "shardwise/kernels/crc32c.h"
#include "shardwise/shm/file.h"

namespace shardwise::recovery {
namespace {

// Returns false if the file ends before `bytes` are full.
bool load(int file, std::size_t offset, shm::Output bytes) {
  return shm::checked(shm::read_at(file, offset, bytes), "read a ledger") == std::ssize(bytes);
}

void store(int file, std::size_t offset, shm::Input bytes) {
  shm::checked(shm::write_at(file, offset, bytes), "write to a ledger");
}

}  // namespace

Ledger::Ledger(int file) : file_(file) {
  if (!load(file_, 0, std::as_writable_bytes(std::span(headers_)))) headers_ = {};
  for (Header& header : headers_) {
    if (!read(header)) header = {};
  }
}

void Ledger::append(std::string_view record) {
  const Header last = newest_header();
  // The record goes before the last one if it fits there, so the file does not grow.
  const bool fits_before = last.number == 0 || sizeof headers_ + record.size() <= last.offset;
  const std::uint64_t offset = fits_before ? sizeof headers_ : last.offset + last.bytes;
  const shm::Input bytes = std::as_bytes(std::span(record));
  store(file_, offset, bytes);
  write(last.number + 1, {last.number + 1, offset, bytes.size(), kernels::crc32c(bytes)});
}

std::optional<std::string> Ledger::newest() const { return read(newest_header()); }

bool Ledger::agree(std::span<const int> files) {
  std::vector<Ledger> ledgers(files.begin(), files.end());
  std::uint64_t common = std::numeric_limits<std::uint64_t>::max();
  for (const Ledger& ledger : ledgers) common = std::min(common, ledger.newest_header().number);
  for (Ledger& ledger : ledgers) {
    if (ledger.newest_header().number > common) ledger.write(common + 1, {});
  }
  return common > 0 && std::ranges::all_of(ledgers, [&](const Ledger& ledger) {
           return ledger.newest_header().number == common;
         });
}

const Ledger::Header& Ledger::newest_header() const {
  return *std::ranges::max_element(headers_, {}, &Header::number);
}

// A record that a later one has begun to overwrite fails its checksum.
std::optional<std::string> Ledger::read(const Header& header) const {
  std::string record(header.bytes, '\0');
  const shm::Output bytes = std::as_writable_bytes(std::span(record));
  const bool is_whole = header.number > 0 && load(file_, header.offset, bytes) &&
                        kernels::crc32c(bytes) == header.checksum;
  return is_whole ? std::optional(record) : std::nullopt;
}

// A kill cannot tear a write that lies within one page.
void Ledger::write(std::uint64_t number, const Header& header) {
  headers_[number % 2] = header;
  store(file_, 0, shm::bytes_of(headers_));
}

}  // namespace shardwise::recovery
