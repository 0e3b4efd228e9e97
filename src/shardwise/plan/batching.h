#pragma once

// Distributes the rows of a batch over data-parallel ranks and their microbatches.

#include <cstdint>
#include <span>
#include <vector>

#include "shardwise/plan/packing.h"

namespace shardwise::packing {

// How documents are given to the model, from the fastest way to the most careful.
enum class Batching : std::uint8_t {
  kPacked,    // Several share a row, with positions that start again.
  kPadded,    // Each has a row of its own, padded to the longest of its microbatch.
  kUnpadded,  // Each has a microbatch of its own.
};

// Rows of one length, padded at their ends.
using Rows = std::vector<Row>;

// The documents in `rows`, without padding.
std::vector<Row> split_documents(std::span<const Row> rows);

// How many microbatches of up to `size` rows each rank needs for its share of `rows`.
std::size_t count_microbatches(std::size_t rows, std::size_t size, std::size_t ranks);

// The microbatches of `rank`, each with at most `size` times `length` tokens, padding included.
//
// A row that is longer than `length` runs alone and without padding. All ranks must run the model
// equally often, so one that runs out gets a row of padding. Dropout's masks follow this split and
// these shapes, so stored runs depend on them.
//
// Encoding one token of a picture costs as much as `picture_cost` tokens of text. A batch with
// pictures is dealt by cost, so that the microbatches that run together take about equally long.
std::vector<Rows> microbatches_for_rank(const Rows& batch, Batching batching, std::size_t length,
                                        std::size_t size, std::size_t rank, std::size_t ranks,
                                        double picture_cost);

}  // namespace shardwise::packing
