#include "shardwise/plan/packing.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace shardwise::packing {
namespace {

constexpr std::size_t kOpenRows = 64;

bool has_labels(std::span<const Token> tokens) {
  return std::ranges::any_of(tokens, [](Token token) { return (token & kLabelled) != 0; });
}

// Nothing can predict the first token of a part that is cut off from what came before it.
Token as_document_start(Token token) { return (token & ~kLabelled) | kDocumentStart; }

}  // namespace

Packer::Packer(std::size_t length) : length_(length) {
  if (length == 0) throw std::invalid_argument("a row must hold at least one token");
}

std::vector<Row> Packer::add_text(std::span<const Token> tokens) {
  std::vector<Row> done;
  for (const Token token : tokens) {
    text_.push_back(text_.empty() ? as_document_start(token) : token);
    if (text_.size() == length_) close(std::exchange(text_, {}), done);
  }
  return done;
}

std::vector<Row> Packer::add_whole(std::span<const Token> tokens) {
  std::vector<Row> done;
  if (tokens.empty() || !has_labels(tokens.subspan(1))) return done;

  Row& row = tokens.size() > length_ ? done.emplace_back() : best_fit(tokens.size());
  row.push_back(as_document_start(tokens.front()));
  row.insert(row.end(), tokens.begin() + 1, tokens.end());
  if (open_.size() > kOpenRows) {
    const auto fullest = std::ranges::max_element(open_, {}, std::ranges::size);
    close(std::move(*fullest), done);
    open_.erase(fullest);
  }
  return done;
}

std::vector<Row> Packer::finish() {
  std::vector<Row> done;
  close(std::exchange(text_, {}), done);
  for (Row& row : std::exchange(open_, {})) close(std::move(row), done);
  return done;
}

Row& Packer::best_fit(std::size_t size) {
  Row* best = nullptr;
  for (Row& row : open_) {
    if (row.size() + size <= length_ && (best == nullptr || row.size() > best->size())) best = &row;
  }
  return best == nullptr ? open_.emplace_back() : *best;
}

void Packer::close(Row row, std::vector<Row>& done) const {
  if (!has_labels(row)) return;
  row.resize(length_, kPadding);
  done.push_back(std::move(row));
}

}  // namespace shardwise::packing
