#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <string>

namespace shardwise::shm {

using Input = std::span<const std::byte>;
using Output = std::span<std::byte>;

// Buffers are cut at multiples of this, so no cut falls inside an element.
inline constexpr std::size_t kCacheLine = 64;
inline constexpr std::size_t kPage = 4096;
inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;
inline constexpr std::size_t kHugePage = 2 * kMiB;

constexpr std::size_t round_down(std::size_t value, std::size_t unit) {
  return value / unit * unit;
}

constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return round_down(value + unit - 1, unit);
}

// Up to `limit` bytes from `start` on: none, once past the end.
template <class Byte>
std::span<Byte> piece(std::span<Byte> whole, std::size_t start, std::size_t limit) {
  start = std::min(start, whole.size());
  return whole.subspan(start, std::min(limit, whole.size() - start));
}

inline void copy(std::byte* to, Input from) {
  if (!from.empty() && to != from.data()) std::memcpy(to, from.data(), from.size());
}

template <class T>
Input bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

template <class T>
T read_as(Input bytes) {
  T value{};
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

// "512 bytes", "1.5 GiB".
std::string describe_bytes(std::size_t bytes);

}  // namespace shardwise::shm
