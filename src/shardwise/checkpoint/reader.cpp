#include "shardwise/checkpoint/reader.h"

#include <algorithm>

#include <ATen/ops/empty.h>
#include <c10/util/strides.h>

#include "shardwise/plan/pieces.h"

namespace shardwise::checkpoint {
namespace {

constexpr std::int64_t kLongestRead = std::int64_t{8} * 1024 * 1024;

std::int64_t element_bytes_of(const StoredTensor& stored) {
  return static_cast<std::int64_t>(c10::elementSize(stored.dtype));
}

}  // namespace

void Reader::fill(const at::Tensor& local, const Region& wanted, const StoredTensor& stored) {
  const std::int64_t longest = kLongestRead / element_bytes_of(stored);
  for (const Piece& piece : stored.pieces) {
    const c10::DimVector strides = c10::contiguous_strides(piece.region.local_shape());
    for (const auto& [span, shape, place] : pieces::plan_reads(piece.region, wanted, longest)) {
      at::Tensor box = local;
      for (std::int64_t dim = 0; dim < std::ssize(shape); ++dim) {
        box = box.slice(dim, place[dim], place[dim] + shape[dim]);
      }
      box.copy_(read(stored, piece, span).as_strided(shape, strides));
    }
  }
}

at::Tensor Reader::whole(const Shape& shape, const StoredTensor& stored) {
  // The files are checked first, so that a size which only the manifest claims is never allocated.
  for (const Piece& piece : stored.pieces) files_.check(piece.blocks.file);
  std::vector<std::vector<Interval>> everything;
  for (const std::int64_t size : shape) everything.push_back({{0, size}});
  at::Tensor tensor = at::empty(shape, stored.dtype);
  fill(tensor, Region(std::move(everything)), stored);
  return tensor;
}

at::Tensor Reader::read(const StoredTensor& stored, const Piece& piece, Interval span) {
  // Only whole blocks can be checked, so the span is widened to those that it touches.
  const std::int64_t width = element_bytes_of(stored);
  const std::int64_t block = piece.blocks.block_bytes;
  const std::int64_t first = span.start * width / block;
  const std::int64_t last = ((span.stop * width) + block - 1) / block;
  const std::int64_t size = std::min(last * block, piece.region.volume() * width) - (first * block);
  if (!buffer_.defined() || buffer_.numel() < size) buffer_ = at::empty({size}, at::kByte);
  auto* const bytes = static_cast<std::byte*>(buffer_.mutable_data_ptr());
  files_.read(piece.blocks, first, {bytes, bytes + size}, stored.name);
  return buffer_.slice(0, (span.start * width) - (first * block), size).view(stored.dtype);
}

}  // namespace shardwise::checkpoint
