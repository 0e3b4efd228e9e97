#pragma once

// What the loops over a Matrix are made of. All of it vectorises.

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <numbers>
#include <numeric>
#include <stdexcept>

#include "shardwise/kernels/element.h"
#include "shardwise/kernels/vectorized.h"

namespace shardwise::kernels {

// The C library's exp does not vectorise. This one is 2^n * e^r with |r| <= ln(2) / 2, and is right
// to two units in the last place.
inline float exponential(float x) {
  constexpr float kLimit = 87;
  constexpr float kRounder = 0x1.8p23F;    // A sum with it has its integer part in the low bits.
  constexpr float kLn2High = 0x1.62ep-1F;  // NOLINT(modernize-use-std-numbers): times n is exact.
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  const float bounded = x < -kLimit ? -kLimit : x;
  const float shifted = (bounded * std::numbers::log2e_v<float>)+kRounder;
  const float n = shifted - kRounder;
  const float r = bounded - (n * kLn2High) - (n * kLn2Low);
  float series = 1.F / 5040;
#pragma GCC unroll 7
  for (const float term : {1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 0.5F, 1.F, 1.F}) {
    series = (series * r) + term;
  }
  const auto power = std::bit_cast<float>((std::bit_cast<std::uint32_t>(shifted) + 127U) << 23U);
  return x > kLimit ? std::numeric_limits<float>::infinity() : series * power;
}

inline double exponential(double x) { return std::exp(x); }

template <class Wide>
Wide sigmoid(Wide x) {
  return 1 / (1 + exponential(-x));
}

// Combines `term(0)` to `term(count - 1)`, in an order that does not depend on the vectors' width.
template <class Wide, class Term, class Combine>
Wide fold(std::int64_t count, Wide neutral, const Term& term, const Combine& combine) {
  constexpr std::int64_t kLanes = 32;
  std::array<Wide, kLanes> lanes{};
  lanes.fill(neutral);
  const std::int64_t whole = count / kLanes * kLanes;
  for (std::int64_t start = 0; start < whole; start += kLanes) {
#pragma omp simd
    for (std::int64_t lane = 0; lane < kLanes; ++lane)
      lanes[lane] = combine(lanes[lane], term(start + lane));
  }
  for (std::int64_t i = whole; i < count; ++i)
    lanes[i - whole] = combine(lanes[i - whole], term(i));
  return std::accumulate(lanes.begin(), lanes.end(), neutral, combine);
}

template <class Wide, class Term>
Wide sum_over(std::int64_t count, const Term& term) {
  return fold(count, Wide{0}, term, std::plus());
}

// Runs `loop.operator()<T, Wide>()` on the widest vectors.
template <class Loop>
void for_dtype(DType dtype, const Loop& loop) {
  const auto run = [&]<class T>(T) {
    vectorized([&] { loop.template operator()<T, Accumulator<T>>(); });
  };
  if (dtype == DType::kBFloat16) {
    run(BFloat16{});
  } else if (dtype == DType::kFloat32) {
    run(float{});
  } else if (dtype == DType::kFloat64) {
    run(double{});
  } else {
    throw std::invalid_argument("fused loops compute in bfloat16, float32 or float64");
  }
}

}  // namespace shardwise::kernels
