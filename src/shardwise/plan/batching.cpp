#include "shardwise/plan/batching.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <stdexcept>
#include <utility>

namespace shardwise::packing {
namespace {

bool is_padding(Token token) { return (token & kPadding) != 0; }

bool is_picture(Token token) { return (token & kPicture) != 0; }

bool has_picture(const Row& row) { return std::ranges::any_of(row, is_picture); }

double cost_of(const Row& row, double picture_cost) {
  const auto pictures = static_cast<double>(std::ranges::count_if(row, is_picture));
  return static_cast<double>(row.size()) + (picture_cost * pictures);
}

Rows padded_to_longest(Rows rows) {
  const std::size_t longest = std::ranges::max_element(rows, {}, &Row::size)->size();
  for (Row& row : rows) row.resize(longest, kPadding);
  return rows;
}

Rows row_of_padding(const Rows& like) { return {Row(like.front().size(), kPadding)}; }

Rows some_of(std::span<const Row> rows, std::size_t start, std::size_t count) {
  rows = rows.subspan(start, std::min(count, rows.size() - start));
  return {rows.begin(), rows.end()};
}

// Documents of like length share a microbatch, so that little of it is padding. With its padding it
// has at most the tokens of `rows` rows of `length`. A longer document runs alone.
std::vector<Rows> group_by_length(std::vector<Row> documents, std::size_t rows,
                                  std::size_t length) {
  std::ranges::stable_sort(documents, std::greater(), &Row::size);
  std::vector<Rows> microbatches;
  for (std::size_t start = 0; start < documents.size(); start += microbatches.back().size()) {
    const std::size_t longest = documents[start].size();
    const std::size_t count = longest > length ? 1 : rows * length / longest;
    microbatches.push_back(padded_to_longest(some_of(documents, start, count)));
  }
  return microbatches;
}

// Fills `count` microbatches of up to `size` rows evenly: the costliest row that is left goes to
// the cheapest one with room.
std::vector<Rows> group_by_cost(Rows rows, std::size_t count, std::size_t size,
                                double picture_cost) {
  struct Group {
    Rows rows;
    double cost = 0;
  };
  for (Row& row : rows) std::erase_if(row, is_padding);
  const auto cost = [&](const Row& row) { return cost_of(row, picture_cost); };
  std::ranges::stable_sort(rows, std::greater(), cost);
  std::vector<Group> groups(std::min(count, rows.size()));
  for (Row& row : rows) {
    Group& cheapest = *std::ranges::min_element(groups, {}, [&](const Group& group) {
      return std::pair(group.rows.size() == size, group.cost);
    });
    cheapest.cost += cost(row);
    cheapest.rows.push_back(std::move(row));
  }
  std::vector<Rows> microbatches;
  microbatches.reserve(groups.size());
  for (Group& group : groups) microbatches.push_back(padded_to_longest(std::move(group.rows)));
  return microbatches;
}

// Each rank takes consecutive rows, and the first ranks take one more than the others.
std::vector<Rows> take_consecutive(const Rows& rows, std::size_t size, std::size_t rank,
                                   std::size_t ranks) {
  const std::size_t share = rows.size() / ranks;
  const std::size_t spare = rows.size() % ranks;
  const auto own = std::span(rows).subspan((rank * share) + std::min(rank, spare),
                                           share + (rank < spare ? 1 : 0));
  std::vector<Rows> microbatches;
  for (std::size_t start = 0; start < own.size(); start += size) {
    microbatches.push_back(some_of(own, start, size));
  }
  microbatches.resize(count_microbatches(rows.size(), size, ranks), row_of_padding(rows));
  return microbatches;
}

// The ranks wait for each other in each microbatch, so those of like cost run together.
std::vector<Rows> take_round_robin(std::vector<Rows> all, std::size_t rank, std::size_t ranks,
                                   double picture_cost) {
  if (all.empty()) throw std::invalid_argument("a batch needs a document with a labelled token");
  std::ranges::stable_sort(all, std::greater(), [&](const Rows& rows) {
    double cost = 0;
    for (const Row& row : rows) cost += cost_of(row, picture_cost);
    return cost;
  });
  all.resize(count_microbatches(all.size(), 1, ranks) * ranks, row_of_padding(all.back()));
  std::vector<Rows> own;
  for (std::size_t index = rank; index < all.size(); index += ranks) {
    own.push_back(std::move(all[index]));
  }
  return own;
}

}  // namespace

std::vector<Row> split_documents(std::span<const Row> rows) {
  std::vector<Row> documents;
  for (const Row& row : rows) {
    for (const Token token : row) {
      if (is_padding(token)) continue;
      if (documents.empty() || (token & kDocumentStart) != 0) documents.emplace_back();
      documents.back().push_back(token);
    }
  }
  return documents;
}

std::size_t count_microbatches(std::size_t rows, std::size_t size, std::size_t ranks) {
  const std::size_t largest_share = (rows + ranks - 1) / ranks;
  return (largest_share + size - 1) / size;
}

std::vector<Rows> microbatches_for_rank(const Rows& batch, Batching batching, std::size_t length,
                                        std::size_t size, std::size_t rank, std::size_t ranks,
                                        double picture_cost) {
  std::vector<Rows> microbatches;
  if (batching == Batching::kUnpadded) {
    for (Row& document : split_documents(batch)) {
      // A document without labels adds nothing to the loss.
      if (std::ranges::any_of(document, [](Token token) { return (token & kLabelled) != 0; })) {
        microbatches.push_back({std::move(document)});
      }
    }
    return take_round_robin(std::move(microbatches), rank, ranks, picture_cost);
  }

  if (batching == Batching::kPadded) {
    // A small batch is spread over all ranks.
    const std::size_t rows = std::min(size, count_microbatches(batch.size(), 1, ranks));
    microbatches = group_by_length(split_documents(batch), rows, length);
    return take_round_robin(std::move(microbatches), rank, ranks, picture_cost);
  }

  Rows ordinary;
  for (Row row : batch) {
    const std::size_t kept = std::min(length, row.size());
    if (std::ranges::all_of(std::span(row).subspan(kept), is_padding)) {
      row.resize(kept);
      ordinary.push_back(std::move(row));
    } else {
      std::erase_if(row, is_padding);
      microbatches.push_back({std::move(row)});
    }
  }
  if (std::ranges::any_of(batch, has_picture)) {
    // The ordinary rows spread over the places that would otherwise get padding.
    const std::size_t fewest = microbatches.size() + count_microbatches(ordinary.size(), size, 1);
    const std::size_t places = (count_microbatches(fewest, 1, ranks) * ranks) - microbatches.size();
    std::ranges::move(group_by_cost(std::move(ordinary), places, size, picture_cost),
                      std::back_inserter(microbatches));
  } else if (microbatches.empty() && !ordinary.empty()) {
    return take_consecutive(ordinary, size, rank, ranks);
  } else {
    for (std::size_t start = 0; start < ordinary.size(); start += size) {
      microbatches.push_back(some_of(ordinary, start, size));
    }
  }
  return take_round_robin(std::move(microbatches), rank, ranks, picture_cost);
}

}  // namespace shardwise::packing
