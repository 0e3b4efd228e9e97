#include "shardwise/shm/call.h"

#include <array>
#include <sstream>

namespace shardwise::shm {
namespace {

std::uint64_t hash_of_part(std::uint64_t from, std::uint64_t to, std::uint64_t bytes) {
  std::uint64_t hash = (from << 32U | to) * 0x9E3779B97F4A7C15U;
  hash = (hash ^ (hash >> 32U) ^ bytes) * 0xD6E8FEB86659FD93U;
  hash = (hash ^ (hash >> 32U)) * 0xD6E8FEB86659FD93U;
  return hash ^ (hash >> 32U);
}

std::string describe_counts(const std::vector<std::size_t>& bytes, kernels::DType dtype) {
  std::string text;
  for (const std::size_t size : bytes) {
    text += (text.empty() ? "" : ", ") + std::to_string(size / size_of(dtype));
  }
  return "[" + text + "]";
}

}  // namespace

const char* name_of(CallKind kind) {
  static constexpr auto kNames =
      std::to_array({"barrier", "broadcast", "reduce", "all_reduce", "gather", "all_gather",
                     "scatter", "reduce_scatter", "all_to_all", "send", "recv"});
  return kNames.at(static_cast<std::size_t>(kind));
}

std::string describe(const Header& header, std::string_view label) {
  const std::string elements =
      std::to_string(header.count) + " x " + std::string(name_of(header.dtype));
  const std::string root =
      header.root == Header::kAnyRank ? "any rank" : "rank " + std::to_string(header.root);
  const auto message_tag = static_cast<std::int64_t>(header.tag);
  std::ostringstream text;
  text << name_of(header.kind) << "(";
  switch (header.kind) {
    case CallKind::kBarrier:
      break;
    case CallKind::kBroadcast:
      text << elements << ", from " << root;
      break;
    case CallKind::kReduce:
      text << elements << ", " << name_of(header.op) << ", to " << root;
      break;
    case CallKind::kAllReduce:
      text << elements << ", " << name_of(header.op);
      break;
    case CallKind::kGather:
      text << name_of(header.dtype) << ", to " << root;
      break;
    case CallKind::kAllGather:
      text << elements << " in all";
      break;
    case CallKind::kScatter:
      text << name_of(header.dtype) << ", from " << root;
      break;
    case CallKind::kReduceScatter:
      text << elements << " in all, " << name_of(header.op);
      break;
    case CallKind::kAllToAll:
      text << name_of(header.dtype);
      break;
    case CallKind::kSend:
      text << elements << ", to " << root << ", tag " << message_tag;
      break;
    case CallKind::kReceive:
      text << elements << ", from " << root << ", tag " << message_tag;
      break;
  }
  text << ")";
  if (!label.empty()) text << " for " << label;
  if (header.is_leaving) text << " in a release callback";
  return text.str();
}

std::uint64_t PartSizes::checksum(int member) const {
  std::uint64_t sum = 0;
  for (std::size_t other = 0; other < sent.size(); ++other) {
    sum += hash_of_part(member, other, sent[other]) - hash_of_part(other, member, expected[other]);
  }
  return sum;
}

std::string PartSizes::describe(kernels::DType dtype) const {
  return "sending " + describe_counts(sent, dtype) + " and expecting " +
         describe_counts(expected, dtype) + " elements";
}

}  // namespace shardwise::shm
