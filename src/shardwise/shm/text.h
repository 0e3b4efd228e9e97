#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

namespace shardwise::shm {

// A string that can lie in shared memory or travel as bytes. Longer ones are cut.
template <std::size_t kCapacity>
class Text {
 public:
  void assign(std::string_view text) { letters_[text.copy(letters_.data(), kCapacity - 1)] = 0; }
  std::string str() const { return letters_.data(); }

 private:
  std::array<char, kCapacity> letters_{};
};

}  // namespace shardwise::shm
