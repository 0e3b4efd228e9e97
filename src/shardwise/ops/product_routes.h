#pragma once

// Which library multiplies two matrices. The CPU's model, the dtype and the shapes decide, and
// never a timing, so that a run repeats bit for bit.

#include <cstdint>
#include <string_view>

#include <ATen/core/Tensor.h>

namespace shardwise::ops {

// The results differ only by the order of their sums. A product that a route is not meant for, such
// as any on an accelerator, takes kAten.
enum class Route : std::uint8_t {
  kAten,
  // 16-bit floats are multiplied as fp32 and rounded once, which is many times as fast on a CPU
  // that would have to emulate them.
  kWidened,
  // Large fp32 products go to oneDNN, which needs AVX-512. ATen's library, MKL, uses that only on
  // Intel's CPUs, and so is half as fast on AMD's.
  kOneDnn,
};

// "aten", "widened", "onednn", or "auto" for the fastest on this CPU.
Route route_named(std::string_view name);

// The dtype in which such factors are multiplied. A caller that uses a factor many times can
// convert it once.
at::ScalarType multiplied_dtype(at::ScalarType dtype, at::Device device,
                                Route route = route_named("auto"));

// The kernels of `product` and `add_product_`, for checked arguments. `bias` may be undefined.
at::Tensor multiply(Route route, const at::Tensor& left, const at::Tensor& right,
                    const at::Tensor& bias);
void multiply_into(Route route, const at::Tensor& sum, const at::Tensor& left,
                   const at::Tensor& right, double beta, double alpha);

}  // namespace shardwise::ops
