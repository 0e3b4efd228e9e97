#include "shardwise/comm/consistency.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iomanip>
#include <limits>
#include <sstream>
#include <vector>

#include <ATen/Dispatch.h>
#include <ATen/Functions.h>

#include "shardwise/kernels/crc32c.h"

namespace shardwise::comm {
namespace {

// What one rank says of one tensor.
struct Listing {
  int rank = 0;
  std::int64_t bytes = 0;
  std::uint32_t checksum = 0;
  std::string type{};  // Its dtype and shape.
};

std::string type_of(const at::Tensor& tensor) {
  return c10::str(tensor.scalar_type(), " of shape ", tensor.sizes());
}

std::uint32_t checksum_of(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.cpu().resolve_conj().resolve_neg().contiguous();
  return kernels::crc32c({static_cast<const std::byte*>(dense.const_data_ptr()), dense.nbytes()});
}

// For each name that the ranks list differently, their listings in the order of the ranks. Usually
// there is none, and then no tensor has to travel.
std::map<std::string, std::vector<Listing>> disagreeing_listings(const Group& group,
                                                                 const NamedTensors& tensors) {
  std::ostringstream own;
  for (const auto& [name, tensor] : tensors) {
    own << std::quoted(name) << std::quoted(type_of(tensor)) << tensor.nbytes() << ' '
        << checksum_of(tensor);
  }
  std::map<std::string, std::vector<Listing>> listings;
  for (int rank = 0; const std::string& text : group.exchange(own.str())) {
    std::istringstream fields(text);
    std::string name;
    Listing one{.rank = rank++};
    while (fields >> std::quoted(name) >> std::quoted(one.type) >> one.bytes >> one.checksum) {
      listings[name].push_back(one);
    }
  }
  std::erase_if(listings, [](const auto& entry) {
    const Listing& first = entry.second.front();
    return std::ranges::all_of(entry.second, [&](const Listing& other) {
      return other.type == first.type && other.checksum == first.checksum;
    });
  });
  return listings;
}

at::Tensor flat_bytes(const at::Tensor& tensor, at::Device device) {
  const at::Tensor dense = at::empty(tensor.sizes(), tensor.options().device(device));
  return dense.copy_(tensor).view(-1).view(at::kByte);
}

// Broadcasts the tensor of the `first` rank to list `name`. Returns it on the ranks whose own has
// the same type and other bits, and an undefined tensor on the rest.
at::Tensor receive_if_different(const Group& group, at::Device device, const NamedTensors& tensors,
                                const std::string& name, const Listing& first) {
  if (first.bytes == 0) return {};
  const bool is_first = group.rank() == first.rank;
  const at::Tensor bytes = is_first ? flat_bytes(tensors.at(name), device)
                                    : at::empty({first.bytes}, at::device(device).dtype(at::kByte));
  group.broadcast(bytes, first.rank);
  const auto own = tensors.find(name);
  if (is_first || own == tensors.end() || type_of(own->second) != first.type ||
      bytes.equal(flat_bytes(own->second, device))) {
    return {};
  }
  return bytes.view(own->second.scalar_type()).view(own->second.sizes());
}

// Whether the two agree in the first half of their digits, measured on the largest finite element.
bool differ_by_rounding(const at::Tensor& own, const at::Tensor& first) {
  if (!own.is_floating_point() || own.element_size() == 1) return false;
  const double epsilon = AT_DISPATCH_FLOATING_TYPES_AND2(
      at::kHalf, at::kBFloat16, own.scalar_type(), "epsilon",
      [] { return static_cast<double>(std::numeric_limits<scalar_t>::epsilon()); });
  const auto largest = first.nan_to_num(0, 0, 0).abs().max().item<double>();
  return at::allclose(own.to(first.device()), first, 0, std::sqrt(epsilon) * largest,
                      /*equal_nan=*/true);
}

}  // namespace

std::map<std::string, std::string> find_differences(const Group& group, at::Device device,
                                                    const NamedTensors& tensors,
                                                    bool allow_rounding) {
  const at::NoGradGuard no_grad;
  const auto listings = disagreeing_listings(group, tensors);
  if (listings.empty()) return {};

  std::string own_verdicts;
  for (const auto& [name, holders] : listings) {
    const at::Tensor first = receive_if_different(group, device, tensors, name, holders.front());
    const bool is_same =
        !first.defined() || (allow_rounding && differ_by_rounding(tensors.at(name), first));
    own_verdicts += is_same ? '=' : 'x';
  }
  const std::vector<std::string> verdicts = group.exchange(own_verdicts);

  const std::vector<int> job_ranks = group.job_ranks();
  std::map<std::string, std::string> differences;
  for (std::size_t index = 0; const auto& [name, holders] : listings) {
    const Listing& first = holders.front();
    for (const Listing& other : holders) {
      if (other.type != first.type) {
        differences.emplace(name,
                            c10::str("is ", first.type, " on rank ", job_ranks[first.rank], " but ",
                                     other.type, " on rank ", job_ranks[other.rank]));
      } else if (verdicts[other.rank][index] != '=') {
        differences.emplace(name, c10::str("differs between rank ", job_ranks[first.rank],
                                           " and rank ", job_ranks[other.rank]));
      }
    }
    ++index;
  }
  return differences;
}

void copy_from_first_rank(const Group& group, at::Device device, const NamedTensors& tensors) {
  const at::NoGradGuard no_grad;
  for (const auto& [name, holders] : disagreeing_listings(group, tensors)) {
    const at::Tensor first = receive_if_different(group, device, tensors, name, holders.front());
    if (first.defined()) tensors.at(name).copy_(first);
  }
}

}  // namespace shardwise::comm
