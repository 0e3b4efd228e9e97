#include "shardwise/shm/waiting_time.h"

namespace shardwise::shm {
namespace {

thread_local Waiting::Clock::duration time_waited{};

}  // namespace

Waiting::~Waiting() { time_waited += Clock::now() - start_; }

Waiting::Clock::duration Waiting::total() { return time_waited; }

}  // namespace shardwise::shm
