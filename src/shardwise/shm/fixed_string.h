#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

namespace shardwise::shm {

// A string that can lie in shared memory or travel as bytes. Longer ones are cut.
template <std::size_t kCapacity>
class FixedString {
 public:
  void assign(std::string_view text) { chars_[text.copy(chars_.data(), kCapacity - 1)] = 0; }
  std::string str() const { return chars_.data(); }

 private:
  std::array<char, kCapacity> chars_{};
};

}  // namespace shardwise::shm
