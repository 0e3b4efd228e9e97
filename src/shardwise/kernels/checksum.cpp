#include "shardwise/kernels/checksum.h"

#include <array>
#include <cstring>

#include "shardwise/kernels/vectorized.h"

namespace shardwise::kernels {
namespace {

template <bool kCopies>
std::uint64_t fletcher_sums(std::span<const std::byte> bytes, std::uint64_t before,
                            std::byte* copy) {
  constexpr std::size_t kLanes = 8;
  constexpr std::uint64_t kOddMultiplier = 0x9E3779B97F4A7C15;
  return vectorized([=] {
    std::array<std::uint64_t, kLanes> sums{};
    std::array<std::uint64_t, kLanes> sums_of_sums{};
    // Changes to a word's highest bits could overflow out of the other two.
    std::array<std::uint64_t, kLanes> upper_halves{};
    for (std::size_t at = 0; at < bytes.size(); at += kLanes * sizeof(std::uint64_t)) {
#pragma omp simd
      for (std::size_t lane = 0; lane < kLanes; ++lane) {
        std::uint64_t word = 0;
        std::memcpy(&word, bytes.data() + at + (lane * sizeof word), sizeof word);
        if constexpr (kCopies) std::memcpy(copy + at + (lane * sizeof word), &word, sizeof word);
        sums[lane] += word;
        sums_of_sums[lane] += sums[lane];
        upper_halves[lane] += word >> 32U;
      }
    }
    std::uint64_t result = before;
    for (const auto& lanes : {sums, sums_of_sums, upper_halves}) {
      for (const std::uint64_t sum : lanes) result = (result * kOddMultiplier) + sum;
    }
    return result;
  });
}

}  // namespace

std::uint64_t checksum(std::span<const std::byte> bytes, std::uint64_t before, std::byte* copy) {
  return copy == nullptr ? fletcher_sums<false>(bytes, before, copy)
                         : fletcher_sums<true>(bytes, before, copy);
}

}  // namespace shardwise::kernels
