#pragma once

// Counter-based random numbers: each is a function of a key and an index alone, so any rank can
// draw any part of a tensor. The function is SplitMix64 at position `key + index`.

#include <cstdint>
#include <span>

namespace shardwise::kernels {

struct Distribution {
  enum class Kind : std::uint8_t {
    kUniform,      // From `a` up to `b`.
    kNormal,       // With mean `a` and deviation `b`.
    kLogNormal,    // The exponential of that.
    kCauchy,       // With median `a` and scale `b`.
    kExponential,  // With rate `a`.
    kGeometric,    // Trials until a success of probability `a`.
    kBernoulli,    // 1 with probability `a`.
  };

  Kind kind = Kind::kUniform;
  double a = 0;
  double b = 1;
  // A uniform number gets no more binary digits than its dtype has, or it might round up to `b`.
  int digits = 53;
};

// Fills `numbers` with those at index `first` and after it.
void draw(std::span<double> numbers, std::uint64_t key, std::int64_t first, Distribution from);
// Integers from `low` on, of `count` different values; 0 stands for 2^64.
void draw(std::span<std::int64_t> numbers, std::uint64_t key, std::int64_t first, std::int64_t low,
          std::uint64_t count);

// The number at `position` of an endless sequence, in which each epoch of `count` numbers is a new
// permutation of those below `count`. A resumed run depends on getting the same sequence.
std::uint64_t shuffled(std::uint64_t position, std::uint64_t count, std::uint64_t seed);

}  // namespace shardwise::kernels
