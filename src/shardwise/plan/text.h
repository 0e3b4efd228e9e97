#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace shardwise {

// "[1, 2, 3]", as Python prints a list.
inline std::string bracketed(std::span<const std::int64_t> numbers) {
  std::string text;
  for (const std::int64_t number : numbers) {
    text += (text.empty() ? "" : ", ") + std::to_string(number);
  }
  return "[" + text + "]";
}

}  // namespace shardwise
