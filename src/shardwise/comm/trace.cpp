#include "shardwise/comm/trace.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include <c10/util/Logging.h>

#include "shardwise/comm/origin.h"

namespace shardwise::trace {

struct Span::Subscription {
  Observer observer;
  std::atomic<bool> is_active = true;
};

namespace {

struct Observers {
  std::mutex mutex;
  std::map<ObserverId, std::shared_ptr<Span::Subscription>> subscriptions;
  ObserverId next_id = 0;
};

Observers& observers() {
  static Observers& observers =
      *new Observers;  // Never destroyed: observers may hold Python objects.
  return observers;
}

thread_local bool is_observing = false;

std::size_t bytes_in(const std::vector<at::Tensor>& tensors) {
  std::size_t bytes = 0;
  for (const at::Tensor& tensor : tensors) {
    bytes += tensor.is_sparse() ? tensor._values().nbytes() + tensor._indices().nbytes()
                                : tensor.numel() * tensor.element_size();
  }
  return bytes;
}

}  // namespace

ObserverId add_observer(Observer observer) {
  auto subscription = std::make_shared<Span::Subscription>();
  subscription->observer = std::move(observer);
  const std::scoped_lock lock(observers().mutex);
  observers().subscriptions[observers().next_id] = std::move(subscription);
  has_observers = true;
  return observers().next_id++;
}

void remove_observer(ObserverId id) {
  std::unique_lock lock(observers().mutex);
  const auto removed = observers().subscriptions.extract(id);
  has_observers = !observers().subscriptions.empty();
  lock.unlock();  // Destroying an observer may run any code.
  if (removed) removed.mapped()->is_active = false;
}

std::shared_ptr<Span> Span::open(Event event) {
  if (is_observing) return nullptr;
  event.phase = comm::current_phase();
  event.module = comm::current_module();
  event.label = comm::current_label();
  event.bytes = std::max(bytes_in(event.inputs), bytes_in(event.outputs));
  for (const auto* tensors : {&event.outputs, &event.inputs}) {
    if (!tensors->empty()) event.dtype = tensors->front().scalar_type();
  }
  auto span = std::make_shared<Span>();
  span->event_ = std::move(event);
  span->restart();
  const std::scoped_lock lock(observers().mutex);
  for (const auto& [id, one] : observers().subscriptions) span->subscriptions_.push_back(one);
  return span;
}

void Span::restart() {
  const auto since_epoch = std::chrono::system_clock::now().time_since_epoch();
  event_.start = std::chrono::duration<double>(since_epoch).count();
  start_ = std::chrono::steady_clock::now();
}

void Span::close() {
  event_.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  const bool was_observing = std::exchange(is_observing, true);
  for (const auto& subscription : std::exchange(subscriptions_, {})) {
    try {
      if (subscription->is_active) subscription->observer(event_);
    } catch (const std::exception& error) {
      LOG(WARNING) << "an observer of " << event_.name << " failed: " << error.what();
    }
  }
  is_observing = was_observing;
  event_ = {};
}

}  // namespace shardwise::trace
