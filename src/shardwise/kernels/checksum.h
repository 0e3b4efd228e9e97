#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace shardwise::kernels {

// Fletcher's sums of `bytes`, a multiple of 64 in number, continued from those of the bytes before.
// It runs at the speed of memory, and notices accidents only. If there is a `copy`, the same pass
// writes the bytes to it.
std::uint64_t checksum(std::span<const std::byte> bytes, std::uint64_t before,
                       std::byte* copy = nullptr);

}  // namespace shardwise::kernels
