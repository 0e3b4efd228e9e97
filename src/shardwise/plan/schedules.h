#pragma once

// The usual schedules. With P ranks, V stages on each and M microbatches, and with F and B the time
// that one microbatch takes on one rank:
//
//                    A rank idles for      Rank r holds at most, in microbatches of one stage
//   GPipe            (P - 1) (F + B)       M
//   1F1B             (P - 1) (F + B)       P - r
//   Interleaved      (P - 1) (F + B) / V   (V + 1) P - 1 - 2 r, if P divides M
//   Zero-bubble V    (P - 1) F / 2         2 P; its halves of B cost F each, and M >= 2 P - 1

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "shardwise/plan/schedule.h"

namespace shardwise::pipeline {

enum class Family : std::uint8_t { kGPipe, kOneFOneB, kInterleaved, kZeroBubbleV };

// "gpipe", "1f1b", "interleaved" or "zbv". Case and punctuation do not matter.
Family family_named(std::string_view name);
std::string_view name_of(Family family);

// The rank of each stage. Only the interleaved schedule has a choice of `stages_per_rank`, and
// takes two by default.
std::vector<int> placement_of(Family family, int ranks, std::optional<int> stages_per_rank = {});

// With fewer microbatches than this, the pipeline would never fill.
int fewest_microbatches(Family family, int ranks);

Plan make_plan(Family family, int ranks, int microbatches, std::optional<int> stages_per_rank = {});

}  // namespace shardwise::pipeline
