#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace shardwise::kernels {

// The element types that the vector loops compute with.
enum class DType : std::uint8_t {
  kBool,
  kUInt8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};

std::size_t size_of(DType dtype);
std::string_view name_of(DType dtype);

constexpr bool is_floating(DType dtype) { return dtype >= DType::kFloat16; }

}  // namespace shardwise::kernels
