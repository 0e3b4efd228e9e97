#pragma once

#include <functional>

namespace shardwise::transport {

// Sockets that a forked child does not keep. Other hosts learn of a death when its connections
// close, which a child that outlives its parent would put off.
class PrivateSockets {
 public:
  // Takes those that appear while `open` runs, since Gloo does not say which are its own.
  explicit PrivateSockets(const std::function<void()>& open);
  PrivateSockets(const PrivateSockets&) = delete;
  PrivateSockets& operator=(const PrivateSockets&) = delete;
  ~PrivateSockets();
};

}  // namespace shardwise::transport
