#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include <gtest/gtest.h>

#include "shardwise/kernels/copy.h"
#include "shardwise/kernels/element.h"
#include "shardwise/kernels/reduce.h"

namespace shardwise::kernels {
namespace {

template <class T>
std::vector<T> reduced(const std::vector<std::vector<T>>& inputs, Reduction reduction) {
  std::vector<const std::byte*> sources;
  sources.reserve(inputs.size());
  for (const auto& input : inputs) sources.push_back(std::as_bytes(std::span(input)).data());
  std::vector<T> output(inputs[0].size());
  reduce(std::as_writable_bytes(std::span(output)).data(), sources, output.size(), reduction);
  return output;
}

// Every value survives the trip through fp32, and every midpoint rounds to the even neighbour.
template <class Half>
void check_rounding(int infinity) {
  const auto value = [](int bits) {
    return static_cast<float>(std::bit_cast<Half>(static_cast<std::uint16_t>(bits)));
  };
  const auto rounded = [](float wide) { return std::bit_cast<std::uint16_t>(Half(wide)); };
  for (int bits = 0; bits <= infinity; ++bits) {
    ASSERT_EQ(rounded(value(bits)), bits);
    ASSERT_EQ(rounded(-value(bits)), bits + 0x8000);
    if (bits + 1 >= infinity) continue;
    const float midpoint = (value(bits) / 2) + (value(bits + 1) / 2);
    ASSERT_EQ(rounded(midpoint), bits + (bits % 2));
    ASSERT_EQ(rounded(std::nextafter(midpoint, 0.0F)), bits);
  }
  EXPECT_TRUE(std::isinf(value(infinity)));
  EXPECT_EQ(rounded(std::numeric_limits<float>::max()), infinity);
  EXPECT_TRUE(std::isnan(static_cast<float>(Half(std::nanf("")))));
}

TEST(Element, Float16RoundsToNearestEven) { check_rounding<Float16>(0x7C00); }

TEST(Element, BFloat16RoundsToNearestEven) { check_rounding<BFloat16>(0x7F80); }

TEST(Reduce, AccumulatesHalvesInFloat) {
  const auto sum = reduced<BFloat16>({{BFloat16(256)}, {BFloat16(1)}, {BFloat16(1)}},
                                     {.dtype = DType::kBFloat16});
  EXPECT_EQ(static_cast<float>(sum[0]), 258);  // In bf16, 256 + 1 is 256.
}

TEST(Reduce, SumsFromLeftToRightAndThenDivides) {
  EXPECT_EQ(reduced<float>({{1e8F}, {-1e8F}, {3}}, {.divisor = 2})[0], 1.5F);
}

TEST(Reduce, ExtremesPropagateNan) {
  const float nan = std::nanf("");
  for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax}) {
    const auto result = reduced<float>({{nan, 1}, {1, nan}}, {.op = op});
    EXPECT_TRUE(std::isnan(result[0]) && std::isnan(result[1]));
  }
}

TEST(Copy, TakesAnyAlignmentAndRefillsWhatItHasRead) {
  std::vector<std::byte> source(1000);
  for (std::size_t i = 0; i < source.size(); ++i) source[i] = static_cast<std::byte>(i % 251);
  for (const std::size_t bytes : {0, 1, 64, 200, 777}) {
    std::vector<std::byte> lane(source.rbegin(), source.rend());
    std::vector<std::byte> read(bytes + 1);
    std::vector<std::byte> uncached(bytes + 3);
    copy_together({read.data() + 1, lane.data(), bytes}, {lane.data(), source.data() + 5, 300});
    copy_uncached({uncached.data() + 3, source.data() + 1, bytes});
    EXPECT_TRUE(std::equal(read.begin() + 1, read.end(), source.rbegin()));
    EXPECT_TRUE(std::equal(lane.begin(), lane.begin() + 300, source.begin() + 5));
    EXPECT_TRUE(std::equal(uncached.begin() + 3, uncached.end(), source.begin() + 1));
  }
}

TEST(SumOfSquares, CoversLanesAndTail) {
  std::vector<float> values(1001);
  std::iota(values.begin(), values.end(), 1.0F);
  EXPECT_EQ(sum_of_squares(std::as_bytes(std::span(values)).data(), 1001, DType::kFloat32),
            1001.0 * 1002 * 2003 / 6);
}

}  // namespace
}  // namespace shardwise::kernels
