#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace shardwise {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The ranks of a group made different calls.
class CollectiveMismatchError : public Error {
 public:
  using Error::Error;
};

// A rank died, left, or did not arrive in time.
class RankFailedError : public Error {
 public:
  RankFailedError(const std::string& message, std::vector<int> ranks)
      : Error(message), ranks_(std::move(ranks)) {}

  const std::vector<int>& ranks() const { return ranks_; }

 private:
  std::vector<int> ranks_;
};

// One of the errors above as plain data, which can be kept and raised again.
struct Failure {
  enum class Kind : std::uint8_t { kOther, kMismatch, kRankFailed, kPooledWrite };

  // The message will read "rank 1 and rank 3 failed: " and then `cause`.
  static Failure of_ranks(std::vector<int> ranks, const std::string& cause);

  std::string message;
  Kind kind = Kind::kOther;
  std::vector<int> ranks{};
};

[[noreturn]] void raise(const Failure& failure);

// PyTorch turns C++ exceptions that it does not know into plain RuntimeErrors on their way out of
// an operator or a backward pass. Bindings install a thrower of a type that survives the trip, so
// the library never catches the classes above by type.
void set_thrower(void (*thrower)(const Failure&));

// "rank 1", "rank 1 and rank 3", "rank 0, rank 1 and rank 3".
std::string describe_ranks(const std::vector<int>& ranks);

}  // namespace shardwise
