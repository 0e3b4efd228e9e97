#include "shardwise/nn/tiles.h"

#include <cmath>
#include <utility>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/logaddexp.h>

#include "shardwise/nn/tile_kernels.h"

namespace shardwise::nn {
namespace {

using enum Mask::Coverage;

// This bounds the memory of a tile whose mask or scores are written out.
constexpr std::int64_t kLongestSide = 1024;

}  // namespace

Tiling::Tiling(Mask mask, Scoring scoring, std::vector<Interval> queries, std::uint64_t seed)
    : mask_(std::move(mask)),
      scoring_(scoring),
      queries_(std::move(queries)),
      generator_(at::detail::createCPUGenerator(seed)) {}

void Tiling::attend(const Qkv& inputs, std::span<const Interval> keys, const Attended& total) {
  for (const Tile& tile : tiles_for(inputs, keys)) {
    const at::Tensor visible = visible_in(tile, inputs);
    const Attended part =
        is_fused(inputs, tile.coverage)
            ? fused::attend(tile.of(inputs), visible, tile.coverage == kCausal, scoring_.scale)
            : math::attend(tile.of(inputs), visible, scoring_, generator_);
    const at::Tensor lse = tile.queries.of(total.lse);
    lse.copy_(at::logaddexp(lse, part.lse));
    const at::Tensor share = part.lse.sub(finite(lse)).exp_().unsqueeze(-1);
    tile.queries.of(total.output).lerp_(part.output.to(share.scalar_type()), share);
  }
}

void Tiling::backward(const Qkv& inputs, std::span<const Interval> keys, const Attended& total,
                      const at::Tensor& output_gradient, const Qkv& gradients) {
  for (const Tile& tile : tiles_for(inputs, keys)) {
    const at::Tensor visible = visible_in(tile, inputs);
    const Attended result{tile.queries.of(total.output), finite(tile.queries.of(total.lse))};
    const at::Tensor arriving = tile.queries.of(output_gradient);
    const Qkv part =
        is_fused(inputs, tile.coverage)
            ? fused::backward(tile.of(inputs), visible, tile.coverage == kCausal, scoring_.scale,
                              result, arriving)
            : math::backward(tile.of(inputs), visible, scoring_, generator_, result, arriving);
    const Qkv sums = tile.of(gradients);
    sums.query.add_(part.query);
    sums.key.add_(part.key);
    sums.value.add_(part.value);
  }
}

std::vector<Tiling::Tile> Tiling::tiles_for(const Qkv& inputs,
                                            std::span<const Interval> keys) const {
  std::vector<Tile> tiles;
  if (inputs.query.numel() == 0) return tiles;
  std::int64_t query_offset = 0;
  for (const Interval& query_range : queries_) {
    std::int64_t key_offset = 0;
    for (const Interval& key_range : keys) {
      cut(inputs, {query_range, query_offset}, {key_range, key_offset}, tiles);
      key_offset += key_range.size();
    }
    query_offset += query_range.size();
  }
  return tiles;
}

// Halving finds the parts that need no mask or no work, and keeps the diagonal's tiles square.
void Tiling::cut(const Qkv& inputs, Range queries, Range keys, std::vector<Tile>& tiles) const {
  const auto halves = [](Range range) -> std::vector<Range> {
    const auto [start, stop] = range.positions;
    if (stop - start <= kLongestSide) return {range};
    const std::int64_t half = (stop - start) / 2;
    return {{{start, start + half}, range.offset}, {{start + half, stop}, range.offset + half}};
  };
  const Mask::Coverage coverage = mask_.coverage(queries.positions, keys.positions);
  if (coverage == kNone) return;
  const bool is_small = std::max(queries.positions.size(), keys.positions.size()) <= kLongestSide;
  if (is_small || (coverage != kSome && is_fused(inputs, coverage))) {
    tiles.push_back({queries, keys, coverage});
    return;
  }
  for (const Range& some_queries : halves(queries)) {
    for (const Range& some_keys : halves(keys)) cut(inputs, some_queries, some_keys, tiles);
  }
}

bool Tiling::is_fused(const Qkv& inputs, Mask::Coverage coverage) const {
  return scoring_.dropout == 0 && !scoring_.softcap && fused::takes(inputs, coverage == kSome);
}

at::Tensor Tiling::visible_in(const Tile& tile, const Qkv& inputs) const {
  if (tile.coverage == kAll || (tile.coverage == kCausal && is_fused(inputs, kCausal))) return {};
  return mask_.visible(tile.queries.positions, tile.keys.positions, inputs.query.device());
}

}  // namespace shardwise::nn
