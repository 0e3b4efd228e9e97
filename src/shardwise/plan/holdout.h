#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace shardwise::packing {

// Draws `count` records for evaluation, given a digest of each. Returns whether each is held out.
//
// Records with one digest fall on one side, so the result may have fewer than `count`. It has more
// only if it would otherwise have none, and it never has all. A resumed run depends on getting the
// same result.
std::vector<bool> held_out(std::span<const std::uint64_t> digests, std::size_t count,
                           std::uint64_t seed);

}  // namespace shardwise::packing
