#include "shardwise/dtensor/random.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <ATen/Parallel.h>

#include "shardwise/dtensor/impl.h"
#include "shardwise/layout/region.h"

namespace shardwise::dtensor {
namespace {

// Calls `visit(first, count)` for each run of global positions in `region`, in its local order.
template <class Visit>
void for_each_run(const Region& region, at::IntArrayRef shape, std::size_t dim, std::int64_t outer,
                  const Visit& visit) {
  const auto is_whole = [&](std::size_t one) {
    return region.intervals[one] == std::vector<Interval>{{0, shape[one]}};
  };
  std::size_t last = shape.size();  // From here on, the region has everything.
  std::int64_t inner = 1;
  while (last > dim && is_whole(last - 1)) inner *= shape[--last];
  if (last == dim) {
    visit(outer * inner, inner);
    return;
  }
  for (const Interval& interval : region.intervals[dim]) {
    const std::int64_t first = (outer * shape[dim]) + interval.start;
    if (last == dim + 1) {
      visit(first * inner, interval.size() * inner);
      continue;
    }
    for (std::int64_t i = 0; i < interval.size(); ++i)
      for_each_run(region, shape, dim + 1, first + i, visit);
  }
}

// `draw(numbers, key, first)` fills a block on the CPU, which is then converted and copied.
template <class Number, class Draw>
void fill(const at::Tensor& dtensor, const OptionalGenerator& generator, const Draw& draw) {
  if (dtensor.is_meta()) return;
  const at::AutoDispatchBelowADInplaceOrView untracked;
  const Contents& contents = contents_of(dtensor);
  const std::uint64_t key = draw_key(contents.mesh, generator);
  const bool is_in_place =
      contents.layout.partials().empty() && !contents.shadow && contents.local.is_contiguous();
  const at::Tensor local =
      is_in_place ? contents.local : at::empty(contents.local.sizes(), contents.local.options());

  constexpr std::int64_t kBlock = 16384;
  const at::Tensor flat = local.view(-1);
  const at::Tensor block =
      at::empty({std::min(kBlock, flat.numel())}, c10::CppTypeToScalarType<Number>::value);
  std::int64_t stored = 0;
  std::int64_t drawn = 0;
  const auto visit = [&](std::int64_t first, std::int64_t count) {
    while (count > 0) {
      const std::int64_t taken = std::min(count, block.numel() - drawn);
      draw(std::span(block.mutable_data_ptr<Number>() + drawn, taken), key, first);
      first += taken;
      count -= taken;
      drawn += taken;
      if (drawn < block.numel() && stored + drawn < flat.numel()) continue;
      flat.narrow(0, stored, drawn).copy_(block.narrow(0, 0, drawn));
      stored += std::exchange(drawn, 0);
    }
  };
  const Region region(contents.layout, dtensor.sizes().vec(), contents.mesh.coordinate());
  if (flat.numel() > 0) for_each_run(region, dtensor.sizes(), 0, 0, visit);
  if (is_in_place) return;
  dtensor.copy_(wrap({local, contents.mesh, contents.layout.without_partials()},
                     Geometry::dense(dtensor.sizes())));
}

}  // namespace

std::uint64_t draw_key(const DeviceMesh& mesh, const OptionalGenerator& generator) {
  const c10::impl::ExcludeDispatchKeyGuard unseen_by_modes(c10::python_ks);
  const comm::ScopedLabel label("the key of a random DTensor");
  const at::Device device = generator ? generator->device() : at::kCPU;
  at::Tensor key = at::empty({}, at::TensorOptions(at::kLong).device(device)).random_(generator);
  for (int dim = 0; dim < mesh.ndim(); ++dim) {
    key = key.to(mesh.group(dim).control_device());
    mesh.group(dim).broadcast(key, 0);
  }
  return key.item<std::int64_t>();
}

void fill_random(const at::Tensor& dtensor, kernels::Distribution distribution,
                 const OptionalGenerator& generator) {
  fill<double>(dtensor, generator,
               [&](std::span<double> numbers, std::uint64_t key, std::int64_t first) {
                 kernels::draw(numbers, key, first, distribution);
               });
}

void fill_random_rows(const at::Tensor& matrix, const at::Tensor& firsts, std::uint64_t key,
                      kernels::Distribution distribution) {
  const auto rows = matrix.accessor<float, 2>();
  const auto starts = firsts.accessor<std::int64_t, 1>();
  TORCH_CHECK_VALUE(starts.size(0) == rows.size(0), "expected an index for each of the rows");
  at::parallel_for(0, rows.size(0), 1, [&](std::int64_t begin, std::int64_t end) {
    std::vector<double> numbers(rows.size(1));
    for (std::int64_t i = begin; i < end; ++i) {
      kernels::draw(numbers, key, starts[i], distribution);
      auto row = rows[i];
      for (std::int64_t j = 0; j < row.size(0); ++j) row[j] = static_cast<float>(numbers[j]);
    }
  });
}

void fill_random(const at::Tensor& dtensor, std::int64_t low, std::uint64_t count,
                 const OptionalGenerator& generator) {
  fill<std::int64_t>(dtensor, generator,
                     [&](std::span<std::int64_t> numbers, std::uint64_t key, std::int64_t first) {
                       kernels::draw(numbers, key, first, low, count);
                     });
}

CommonSeed::CommonSeed(const DeviceMesh& mesh, const OptionalGenerator& generator)
    : generator_(generator.value_or(at::globalContext().defaultGenerator(mesh.device()))) {
  const std::uint64_t key = draw_key(mesh, generator);
  state_ = generator_.get_state();
  generator_.set_current_seed(key);
}

}  // namespace shardwise::dtensor
