#include "shardwise/kernels/random.h"

#include <cmath>
#include <numbers>
#include <stdexcept>
#include <utility>

namespace shardwise::kernels {
namespace {

std::uint64_t bits_at(std::uint64_t key, std::uint64_t index) {
  std::uint64_t bits = (key + index) * 0x9E3779B97F4A7C15U;
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31U);
}

// Returns a number strictly between 0 and 1.
double open_unit(std::uint64_t bits) {
  return (static_cast<double>(static_cast<std::int64_t>(bits >> 12U)) + 0.5) * 0x1p-52;
}

double normal(std::uint64_t bits) {
  const double angle = 2 * std::numbers::pi * open_unit(bits_at(bits, 1));
  return std::sqrt(-2 * std::log(open_unit(bits))) * std::cos(angle);
}

}  // namespace

void draw(std::span<double> numbers, std::uint64_t key, std::int64_t first, Distribution from) {
  const auto fill = [&](const auto& number_of) {
    for (std::size_t i = 0; i < numbers.size(); ++i)
      numbers[i] = number_of(bits_at(key, first + i));
  };
  const double a = from.a;
  const double b = from.b;
  using enum Distribution::Kind;
  using Bits = std::uint64_t;
  switch (from.kind) {
    case kUniform: {
      const double step = std::ldexp(b - a, -from.digits);
      const auto dropped = static_cast<unsigned>(64 - from.digits);
      fill([=](Bits bits) { return a + (step * static_cast<double>(bits >> dropped)); });
      break;
    }
    case kNormal:
      fill([=](Bits bits) { return a + (b * normal(bits)); });
      break;
    case kLogNormal:
      fill([=](Bits bits) { return std::exp(a + (b * normal(bits))); });
      break;
    case kCauchy:
      fill([=](Bits bits) {
        return a + (b * std::tan(std::numbers::pi * (open_unit(bits) - 0.5)));
      });
      break;
    case kExponential:
      fill([=](Bits bits) { return -std::log(open_unit(bits)) / a; });
      break;
    case kGeometric:
      fill([=](Bits bits) { return std::ceil(std::log(open_unit(bits)) / std::log1p(-a)); });
      break;
    case kBernoulli:
      fill([=](Bits bits) { return open_unit(bits) < a ? 1.0 : 0.0; });
      break;
  }
}

void draw(std::span<std::int64_t> numbers, std::uint64_t key, std::int64_t first, std::int64_t low,
          std::uint64_t count) {
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    const std::uint64_t bits = bits_at(key, first + i);
    numbers[i] = static_cast<std::int64_t>(low + (count == 0 ? bits : bits % count));
  }
}

// A Feistel network permutes numbers of two halves with no table. Repeating it until the result is
// below `count` permutes those.
std::uint64_t shuffled(std::uint64_t position, std::uint64_t count, std::uint64_t seed) {
  if (count == 0) throw std::invalid_argument("there is nothing to shuffle");
  // With only 6 rounds, the orders of a few numbers are measurably uneven.
  constexpr std::uint64_t kRounds = 12;
  unsigned half = 2;
  while (((count - 1) >> half >> half) != 0) ++half;
  const std::uint64_t mask = (std::uint64_t{1} << half) - 1;
  const std::uint64_t key = bits_at(bits_at(seed, 1), position / count);

  std::uint64_t number = position % count;
  do {
    std::uint64_t left = number >> half;
    std::uint64_t right = number & mask;
    for (std::uint64_t round = 0; round < kRounds; ++round) {
      left = std::exchange(right, left ^ (bits_at(bits_at(key, round), right) & mask));
    }
    number = (left << half) | right;
  } while (number >= count);
  return number;
}

}  // namespace shardwise::kernels
