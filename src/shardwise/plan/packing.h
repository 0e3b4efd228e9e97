#pragma once

// Packs documents into rows of one length, holding only a few rows at a time.

#include <cstdint>
#include <span>
#include <vector>

namespace shardwise::packing {

// An id, with high bits that say what training does with it.
using Token = std::uint32_t;
using Row = std::vector<Token>;

constexpr Token kLabelled = 0x2000'0000;       // The token is predicted, and so counts in the loss.
constexpr Token kDocumentStart = 0x4000'0000;  // The token attends to nothing before it.
constexpr Token kPicture = 0x1000'0000;  // The id is the number of the picture that it is part of.
constexpr Token kIdBits = kPicture - 1;
constexpr Token kPadding = 0x8000'0000;

// Each call returns the rows that are done, padded, and without those that have nothing to learn.
class Packer {
 public:
  explicit Packer(std::size_t length);

  // Text runs on from row to row.
  std::vector<Row> add_text(std::span<const Token> tokens);
  // The tokens go into the fullest row that has room. If they are longer than a row, they get a
  // longer one.
  std::vector<Row> add_whole(std::span<const Token> tokens);
  std::vector<Row> finish();

 private:
  Row& best_fit(std::size_t size);
  void close(Row row, std::vector<Row>& done) const;

  std::size_t length_;
  Row text_;
  std::vector<Row> open_;
};

}  // namespace shardwise::packing
