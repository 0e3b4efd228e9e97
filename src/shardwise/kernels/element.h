#pragma once

// The C++ type behind each DType. The 16-bit floats convert with integer arithmetic and selects
// alone, so that a loop over them vectorises on every instruction set.

#include <bit>
#include <cstdint>
#include <stdexcept>
#include <type_traits>

#include "shardwise/kernels/dtype.h"

namespace shardwise::kernels {

class BFloat16 {
 public:
  BFloat16() = default;

  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t to_nearest_even = 0x7FFFU + ((wide >> 16U) & 1U);
    const bool is_nan = (wide & 0x7FFFFFFFU) > 0x7F800000U;
    bits_ = static_cast<std::uint16_t>(is_nan ? 0x7FC0U : (wide + to_nearest_even) >> 16U);
  }

  explicit operator float() const { return std::bit_cast<float>(std::uint32_t{bits_} << 16U); }

 private:
  std::uint16_t bits_;
};

class Float16 {
 public:
  Float16() = default;

  explicit Float16(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = wide & 0x7FFFFFFFU;
    const std::uint32_t to_nearest_even = 0xFFFU + ((magnitude >> 13U) & 1U);
    std::uint32_t half = (magnitude - kRebias + to_nearest_even) >> 13U;
    // Floats in [0.5, 1) are 2^-24 apart, as subnormal halves are, so the addition rounds for us.
    const std::uint32_t subnormal =
        std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000U;
    half = magnitude < 0x38800000U ? subnormal : half;
    half = magnitude >= 0x47800000U ? 0x7C00U : half;
    half = magnitude > 0x7F800000U ? 0x7E00U : half;
    bits_ = static_cast<std::uint16_t>(half | ((wide >> 16U) & 0x8000U));
  }

  explicit operator float() const {
    const std::uint32_t magnitude = bits_ & 0x7FFFU;
    std::uint32_t wide = (magnitude << 13U) + kRebias;
    const auto subnormal =
        std::bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    wide = magnitude < 0x0400U ? subnormal : wide;
    wide = magnitude >= 0x7C00U ? wide + kRebias : wide;
    return std::bit_cast<float>(wide | ((bits_ & 0x8000U) << 16U));
  }

 private:
  static constexpr std::uint32_t kRebias = (127U - 15U) << 23U;
  std::uint16_t bits_;
};

// The type in which values of type T are combined.
template <class T>
using Accumulator = std::conditional_t<std::is_class_v<T>, float, T>;

// Calls `visit.operator()<T>()` with the C++ type of `dtype`.
template <class Visitor>
decltype(auto) with_element_type(DType dtype, const Visitor& visit) {
  switch (dtype) {
    case DType::kBool:
    case DType::kUInt8:
      return visit.template operator()<std::uint8_t>();
    case DType::kInt8:
      return visit.template operator()<std::int8_t>();
    case DType::kInt16:
      return visit.template operator()<std::int16_t>();
    case DType::kInt32:
      return visit.template operator()<std::int32_t>();
    case DType::kInt64:
      return visit.template operator()<std::int64_t>();
    case DType::kFloat16:
      return visit.template operator()<Float16>();
    case DType::kBFloat16:
      return visit.template operator()<BFloat16>();
    case DType::kFloat32:
      return visit.template operator()<float>();
    case DType::kFloat64:
      return visit.template operator()<double>();
  }
  throw std::invalid_argument("unknown element type");
}

}  // namespace shardwise::kernels
