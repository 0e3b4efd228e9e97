#include "shardwise/kernels/copy.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "shardwise/kernels/vectorized.h"

namespace shardwise::kernels {
namespace {

constexpr std::size_t kLine = 64;

std::size_t needed(Copy copy) { return copy.to == copy.from ? 0 : copy.bytes; }

void copy_range(Copy copy, std::size_t start, std::size_t stop) {
  if (start < stop) std::memcpy(copy.to + start, copy.from + start, stop - start);
}

template <std::size_t kCount>
void copy_by_lines(std::array<Copy, kCount> copies) {
  const std::size_t together = std::ranges::min(copies, {}, &Copy::bytes).bytes / kLine * kLine;
  vectorized([=] {
    using Half [[gnu::vector_size(kLine / 2)]] = char;
    const std::array<Copy, kCount> local = copies;  // The compiler can see that no store hits it.
    for (std::size_t start = 0; start < together; start += kLine) {
      for (const Copy& copy : local) {
        for (const std::size_t at : {start, start + sizeof(Half)}) {
          Half half;
          std::memcpy(&half, copy.from + at, sizeof half);
          std::memcpy(copy.to + at, &half, sizeof half);
        }
      }
    }
  });
  for (const Copy& copy : copies) copy_range(copy, together, copy.bytes);
}

}  // namespace

void copy_together(Copy first, Copy second, Copy third) {
  std::array<Copy, 3> copies{};
  std::size_t count = 0;
  for (const Copy& copy : {first, second, third}) {
    if (needed(copy) > 0) copies[count++] = copy;
  }
  if (count == 1) copy_range(copies[0], 0, copies[0].bytes);
  if (count == 2) copy_by_lines<2>({copies[0], copies[1]});
  if (count == 3) copy_by_lines(copies);
}

void copy_uncached(Copy copy) {
  const std::size_t bytes = needed(copy);
  std::size_t done = 0;
#ifdef __x86_64__
  done = std::min(bytes, -reinterpret_cast<std::uintptr_t>(copy.to) % kLine);
  copy_range(copy, 0, done);
  for (; done + kLine <= bytes; done += kLine) {
    auto* to = reinterpret_cast<__m128i*>(copy.to + done);
    const auto* from = reinterpret_cast<const __m128i*>(copy.from + done);
    for (int i = 0; i < 4; ++i) _mm_stream_si128(to + i, _mm_loadu_si128(from + i));
  }
  _mm_sfence();
#endif
  copy_range(copy, done, bytes);
}

}  // namespace shardwise::kernels
