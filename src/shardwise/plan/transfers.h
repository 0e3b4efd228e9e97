#pragma once

// Passes that add sends and receives to a plan, wherever neighbouring stages are on two ranks. In
// both, a rank receives another's messages in the order that they were sent, so none needs a tag.

#include "shardwise/plan/schedule.h"

namespace shardwise::pipeline {

// This is for a backend whose sends queue. Each send is as early and each receive as late as it can
// be, so no rank waits for anything that it does not need yet.
Plan with_queued_transfers(const Plan& plan);

// This is for a backend that runs a rank's sends and receives one after another, as NCCL does on
// its stream. All ranks meet in one order: that in which stages of equal cost would send.
Plan with_blocking_transfers(const Plan& plan);

}  // namespace shardwise::pipeline
