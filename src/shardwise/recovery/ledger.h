#pragma once

// A rank's ledger has its last two *records*. A record is all that a successor needs besides the
// tensors, such as the step and the random state.
//
// All ranks append the same series of records, and meet between any two. So when they are killed,
// none is more than one record ahead, and all still have the newest record of the slowest.

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace shardwise::recovery {

class Ledger {
 public:
  // The launcher owns the file. A rank does not map it, so no stray pointer can reach it.
  explicit Ledger(int file);

  // If the rank is killed within this, the record before stays the newest.
  void append(std::string_view record);
  std::optional<std::string> newest() const;

  // Takes every ledger back to the newest record that all have, and returns whether there is one.
  // No rank may be alive.
  static bool agree(std::span<const int> files);

 private:
  struct Header {
    std::uint64_t number = 0;  // Records count from 1.
    std::uint64_t offset = 0;
    std::uint64_t bytes = 0;
    std::uint64_t checksum = 0;
  };

  const Header& newest_header() const;
  std::optional<std::string> read(const Header& header) const;
  void write(std::uint64_t number, const Header& header);

  int file_;
  std::array<Header, 2> headers_{};  // The file starts with these. Even records have the first.
};

}  // namespace shardwise::recovery
