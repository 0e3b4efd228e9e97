#pragma once

// Random calls of random sizes, each checked against a serial computation. Ranks draw the same
// calls from equal seeds.

#include <algorithm>
#include <cstdint>
#include <future>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "shardwise/transport/communicator.h"

namespace shardwise::testing {

class RandomCalls {
 public:
  static constexpr std::size_t kLargestPart = std::size_t{1} << 17U;  // Elements.

  RandomCalls(transport::Communicator& group, unsigned seed)
      : group_(group), random_(seed), delays_(seed + group.rank() + 1) {
    if (group.members().host_count() == 1) shared_ = group.allocate(region_bytes() * size());
  }

  // Throws std::logic_error for a wrong result.
  void make_one() {
    if (delays_() % 8 == 0)
      std::this_thread::sleep_for(std::chrono::microseconds(delays_() % 2000));
    ++call_;
    // Usually all ranks use shared memory or none does, and sometimes each decides for itself.
    const unsigned memory = random_() % 4;
    used_ = 0;
    is_shared_ = shared_ && (memory == 0 || (memory == 1 && delays_() % 2 == 0));
    buffers_.clear();
    const unsigned widest = random_() % 18;
    counts_.resize(static_cast<std::size_t>(size()) * size());
    for (std::size_t& count : counts_)
      count = random_() % (1U << (random_() % 4 == 0 ? random_() % (widest + 1) : widest));
    root_ = static_cast<int>(random_() % size());

    using Call = void (RandomCalls::*)();
    static constexpr auto kCalls = std::to_array<Call>(
        {&RandomCalls::broadcast, &RandomCalls::reduce, &RandomCalls::all_reduce,
         &RandomCalls::gather, &RandomCalls::scatter, &RandomCalls::all_gather,
         &RandomCalls::reduce_scatter, &RandomCalls::all_to_all, &RandomCalls::messages});
    (this->*kCalls[random_() % kCalls.size()])();
  }

 private:
  using Number = std::uint32_t;
  static constexpr kernels::Reduction kSum{kernels::DType::kUInt32};
  static constexpr int kAll = -1;

  int rank() const { return group_.rank(); }
  int size() const { return group_.size(); }
  std::size_t region_bytes() const { return sizeof(Number) * kLargestPart * 2 * size(); }
  std::size_t count(int from, int to) const { return counts_[(from * size()) + to]; }

  // Element `index` of what `from` has for `to`. From kAll, the sum of those.
  Number value(int from, int to, std::size_t index) const {
    const Number weight = from == kAll ? size() * (size() + 1) / 2 : from + 1;
    return weight * static_cast<Number>((index * 2654435761U) + (to * std::size_t{40503}) + call_);
  }

  std::span<Number> room(std::size_t count) {
    if (!is_shared_) return buffers_.emplace_back(count);
    auto* region = reinterpret_cast<Number*>(shared_->data() + (rank() * region_bytes()));
    return {region + std::exchange(used_, used_ + count), count};
  }

  shm::Output blank(std::size_t count) { return as_writable_bytes(room(count)); }

  shm::Output filled(int to, std::size_t count) {
    const std::span<Number> numbers = room(count);
    for (std::size_t i = 0; i < count; ++i) numbers[i] = value(rank(), to, i);
    return as_writable_bytes(numbers);
  }

  void expect(shm::Input bytes, int from, int to) const {
    const auto* numbers = reinterpret_cast<const Number*>(bytes.data());
    for (std::size_t i = 0; i < bytes.size() / sizeof(Number); ++i) {
      if (numbers[i] == value(from, to, i)) continue;
      throw std::logic_error("rank " + std::to_string(rank()) + " has a wrong element " +
                             std::to_string(i) + " after call " + std::to_string(call_) + ", " +
                             group_.status_table().last_call(rank()));
    }
  }

  template <class Part, class Make>
  std::vector<Part> each(const Make& make) {
    std::vector<Part> parts(size());
    for (int member = 0; member < size(); ++member) parts[member] = make(member);
    return parts;
  }

  void broadcast() {
    const shm::Output buffer = filled(0, count(0, 0));
    group_.broadcast(buffer, kSum.dtype, root_);
    expect(buffer, root_, 0);
  }

  void reduce() {
    const shm::Output buffer = filled(0, count(0, 0));
    group_.reduce(buffer, kSum, root_);
    expect(buffer, rank() == root_ ? kAll : rank(), 0);
  }

  void all_reduce() {
    const shm::Output buffer = filled(0, count(0, 0) * size());
    group_.all_reduce(buffer, kSum);
    expect(buffer, kAll, 0);
  }

  void gather() {
    const auto outputs = each<shm::Output>([&](int from) { return blank(count(from, 0)); });
    group_.gather(outputs, filled(0, count(rank(), 0)), kSum.dtype, root_);
    for (int from = 0; from < size() && rank() == root_; ++from) expect(outputs[from], from, 0);
  }

  void scatter() {
    const auto inputs = each<shm::Input>([&](int to) { return filled(to, count(0, to)); });
    const shm::Output output = blank(count(0, rank()));
    group_.scatter(output, inputs, kSum.dtype, root_);
    expect(output, root_, rank());
  }

  void all_gather() {
    const auto outputs = each<shm::Output>([&](int from) { return blank(count(from, 0)); });
    group_.all_gather(outputs, filled(0, count(rank(), 0)), kSum.dtype);
    for (int from = 0; from < size(); ++from) expect(outputs[from], from, 0);
  }

  void reduce_scatter() {
    const auto inputs = each<shm::Input>([&](int to) { return filled(to, count(0, to)); });
    const shm::Output output = blank(count(0, rank()));
    group_.reduce_scatter(output, inputs, kSum);
    expect(output, kAll, rank());
  }

  void all_to_all() {
    const auto inputs = each<shm::Input>([&](int to) { return filled(to, count(rank(), to)); });
    const auto outputs = each<shm::Output>([&](int from) { return blank(count(from, rank())); });
    group_.all_to_all(outputs, inputs, kSum.dtype);
    for (int from = 0; from < size(); ++from) expect(outputs[from], from, rank());
  }

  // Everyone to everyone, with a collective between the sends and the receives.
  void messages() {
    transport::PointToPoint& point_to_point = group_.point_to_point();
    std::vector<transport::PointToPoint::Handle> transfers;
    const auto ignore = [](int /*peer*/, const std::optional<Failure>& /*failure*/) {};
    const auto tag = [&](int from) { return (call_ * size()) + from; };
    const auto outputs = each<shm::Output>([&](int from) { return blank(count(from, rank())); });
    for (int to = 0; to < size(); ++to) {
      const shm::Input input = filled(to, count(rank(), to));
      transfers.push_back(point_to_point.send(input, kSum.dtype, to, tag(rank()), ignore));
    }
    group_.barrier();
    for (int from = 0; from < size(); ++from) {
      const int named = from == root_ ? transport::PointToPoint::kAnyone : from;
      transfers.push_back(
          point_to_point.receive(outputs[from], kSum.dtype, named, tag(from), ignore));
    }
    for (const auto& transfer : transfers) {
      point_to_point.watch(transfer, group_.members().timeout);
      point_to_point.wait(transfer);
    }
    group_.status_table().check();
    for (int from = 0; from < size(); ++from) expect(outputs[from], from, rank());
  }

  transport::Communicator& group_;
  std::mt19937 random_;
  std::mt19937 delays_;
  std::shared_ptr<shm::Segment> shared_;

  int call_ = 0;
  int root_ = 0;
  std::vector<std::size_t> counts_;
  bool is_shared_ = false;
  std::size_t used_ = 0;
  std::vector<std::vector<Number>> buffers_;
};

}  // namespace shardwise::testing
