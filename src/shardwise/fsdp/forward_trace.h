#pragma once

// Ranks may use different parameters, so their autograd graphs may differ, yet they must make the
// same collective calls in the same order. So an outermost forward traces each *visit* to a unit:
// when it entered and when it left. Backward replays the trace in reverse, unsharding a unit where
// forward left it and reducing its gradients where forward entered it. Autograd's hooks only say
// how far backward has come; whatever they pass over is replayed all the same.

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardwise/autograd/nodes.h"
#include "shardwise/dtensor/pool.h"

namespace shardwise::fsdp {

class Unit;

class ForwardTrace : public std::enable_shared_from_this<ForwardTrace> {
 public:
  using Visit = std::size_t;

  // `units` are the outermost unit and all within it, and `pools` the groups that pool for them.
  ForwardTrace(std::vector<std::shared_ptr<Unit>> units, std::vector<comm::Group> pools);

  // Gives `full_weights` the history through which their gradients reach the unit's parameters.
  Visit record_entry(const std::shared_ptr<Unit>& unit, std::span<const at::Tensor> full_weights);
  // Returns whether backward can come to this visit. A visit may have several exits.
  bool record_exit(Visit visit, std::span<const at::Tensor> outputs);

 private:
  struct VisitState {
    std::shared_ptr<Unit> unit;
    std::uint64_t first_node;  // Autograd's sequence number at the entry.
    std::size_t entry;         // Its place among the events.
    bool is_open = false;
  };

  struct Event {
    Visit visit;
    bool is_exit;
  };

  // The state of one backward.
  struct Replay {
    int task;              // Autograd's graph task.
    std::size_t unplayed;  // The events before this one are still to come.
    dtensor::Window window;
  };

  class Finisher;

  Replay* join_backward();
  void play_down_to(std::size_t event);
  void open(VisitState& visit, std::size_t event);
  static void close(VisitState& visit);
  void reach_entry(Visit visit);
  void finish();
  void abandon();

  std::vector<std::shared_ptr<Unit>> units_;
  std::vector<comm::Group> pools_;
  std::uint64_t serial_;
  std::vector<VisitState> visits_;
  std::vector<Event> events_;
  std::optional<Replay> replay_;
};

}  // namespace shardwise::fsdp
