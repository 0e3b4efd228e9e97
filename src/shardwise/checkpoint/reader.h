#pragma once

#include <string>
#include <utility>
#include <vector>

#include <ATen/core/Tensor.h>

#include "shardwise/checkpoint/files.h"
#include "shardwise/layout/region.h"

namespace shardwise::checkpoint {

// The region of a tensor that one rank saved, as a dense array.
struct Piece {
  Region region;
  Blocks blocks;
};

struct StoredTensor {
  std::string name;
  at::ScalarType dtype;
  std::vector<Piece> pieces;
};

// Reads any region of a checkpoint's tensors through one small buffer.
class Reader {
 public:
  explicit Reader(Files files) : files_(std::move(files)) {}

  // Fills `local`, of any dtype and device, with the elements of `wanted`.
  void fill(const at::Tensor& local, const Region& wanted, const StoredTensor& stored);
  // Returns the whole tensor on the CPU.
  at::Tensor whole(const Shape& shape, const StoredTensor& stored);

 private:
  // The elements of `piece` from the start of `span` on, which last until the next call.
  at::Tensor read(const StoredTensor& stored, const Piece& piece, Interval span);

  Files files_;
  at::Tensor buffer_;
};

}  // namespace shardwise::checkpoint
