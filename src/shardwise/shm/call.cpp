#include "shardwise/shm/call.h"

#include <sstream>

namespace shardwise::shm {

std::string describe(const Header& header, std::string_view label) {
  const std::string elements =
      std::to_string(header.count) + " x " + std::string(name_of(header.dtype));
  std::ostringstream text;
  switch (header.kind) {
    case CallKind::kBarrier:
      text << "barrier()";
      break;
    case CallKind::kBroadcast:
      text << "broadcast(" << elements << ", from rank " << header.root << ")";
      break;
    case CallKind::kAllGather:
      text << "all_gather(" << elements << " in all)";
      break;
    case CallKind::kAllReduce:
      text << "all_reduce(" << elements << ", " << name_of(header.op) << ")";
      break;
    case CallKind::kReduceScatter:
      text << "reduce_scatter(" << elements << " in all, " << name_of(header.op) << ")";
      break;
    case CallKind::kAllocate:
      text << "allocate(" << header.count << " shared bytes)";
      break;
  }
  if (!label.empty()) text << " for " << label;
  return text.str();
}

}  // namespace shardwise::shm
