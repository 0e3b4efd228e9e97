#include "shardwise/kernels/cross_entropy.h"

#include <cmath>
#include <limits>
#include <vector>

#include "shardwise/kernels/arithmetic.h"

namespace shardwise::kernels {
namespace {

// Calls `loop(outputs, logit_of, slope_of)`, whose last two take an index.
template <class Loop>
void for_logits(const Logits& logits, const Loop& loop) {
  for_dtype(logits.dtype, [&]<class T, class Wide> {
    T* const outputs = static_cast<T*>(logits.outputs);
    const auto scale = static_cast<Wide>(logits.scale);
    const auto cap = static_cast<Wide>(logits.cap);
    if (cap == 0) {
      loop(
          outputs, [=](std::int64_t i) { return scale * static_cast<Wide>(outputs[i]); },
          [=](std::int64_t) { return scale; });
      return;
    }
    thread_local std::vector<Wide> scratch;
    scratch.resize(logits.classes);
    Wide* const bounded = scratch.data();
    for_each_element(logits.classes, [=, slope = scale / cap](std::int64_t i) {
      bounded[i] = hyperbolic_tangent(slope * static_cast<Wide>(outputs[i]));
    });
    loop(
        outputs, [=](std::int64_t i) { return cap * bounded[i]; },
        [=](std::int64_t i) { return scale * (1 - (bounded[i] * bounded[i])); });
  });
}

template <class Logit>
auto largest_of(std::int64_t count, const Logit& logit) {
  using Wide = decltype(logit(0));
  return fold(count, std::numeric_limits<Wide>::lowest(), logit,
              [](Wide a, Wide b) { return larger(a, b); });
}

// Odds below e^-60 count for nothing, and would become subnormals, on which products crawl.
template <class Wide>
Wide odds_for(Wide below_top) {
  return below_top < -60 ? 0 : exponential(below_top);
}

// A row's softmax, as odds against its likeliest class. A thread has one at a time.
template <class Wide>
struct Softmax {
  template <class Logit>
  Softmax(std::int64_t classes, const Logit& logit, const double* lse = nullptr)
      : top(lse == nullptr ? largest_of(classes, logit) : static_cast<Wide>(*lse)) {
    thread_local std::vector<Wide> scratch;
    scratch.resize(classes);
    Wide* const own = odds = scratch.data();
    for_each_element(classes,
                     [=, top = top](std::int64_t i) { own[i] = odds_for(logit(i) - top); });
    total = lse == nullptr ? sum_over<Wide>(classes, [=](std::int64_t i) { return own[i]; })
                           : static_cast<Wide>(std::exp(*lse - top));
  }

  // The expected distance of a logit from the top. The entropy is log(total) minus this.
  template <class Logit>
  Wide expected_gap(std::int64_t classes, const Logit& logit) const {
    const auto term = [=, *this](std::int64_t i) { return odds[i] * (logit(i) - top); };
    return sum_over<Wide>(classes, term) / total;
  }

  Wide top;
  Wide* odds = nullptr;
  Wide total = 0;
};

}  // namespace

double log_sum_exp(const Logits& logits) {
  double result = 0;
  for_logits(logits, [&](auto* /*outputs*/, const auto& logit, const auto& /*slope*/) {
    const auto top = largest_of(logits.classes, logit);
    const auto total = sum_over<decltype(logit(0))>(
        logits.classes, [=](std::int64_t i) { return odds_for(logit(i) - top); });
    result = top + std::log(total);
  });
  return result;
}

double cross_entropy(const Logits& logits, std::int64_t label, double weight, const double* lse) {
  double loss = 0;
  for_logits(logits, [&]<class T>(T* outputs, const auto& logit, const auto& slope) {
    using Wide = Accumulator<T>;
    const std::int64_t classes = logits.classes;
    const Softmax<Wide> softmax(classes, logit, lse);
    Wide* const odds = softmax.odds;
    if (label >= 0) {
      loss = std::log(softmax.total) + (softmax.top - logit(label));
      odds[label] -= softmax.total;
    }
    const auto factor = static_cast<Wide>(weight / softmax.total);
    for_each_element(classes, [=](std::int64_t i) {
      outputs[i] = static_cast<T>(odds[i] * (factor * slope(i)));
    });
  });
  return loss;
}

Prediction predict(const Logits& logits, std::int64_t label) {
  Prediction found;
  for_logits(logits, [&]<class T>(T* /*outputs*/, const auto& logit, const auto& /*slope*/) {
    using Wide = Accumulator<T>;
    const std::int64_t classes = logits.classes;
    const Softmax<Wide> softmax(classes, logit);
    const Wide* const odds = softmax.odds;
    const Wide squares = sum_over<Wide>(classes, [=](std::int64_t i) { return odds[i] * odds[i]; });
    const double log_total = std::log(softmax.total);
    found = {.log_prob = (logit(label) - softmax.top) - log_total,
             .entropy = log_total - softmax.expected_gap(classes, logit),
             .log_sum_squares = std::log(squares) - (2 * log_total),
             .mean_logit = sum_over<Wide>(classes, logit) / static_cast<double>(classes),
             .is_top = logit(label) >= softmax.top && largest_of(label, logit) < softmax.top};
  });
  return found;
}

void predict_backward(const Logits& logits, std::int64_t label, double to_log_prob,
                      double to_entropy) {
  for_logits(logits, [&]<class T>(T* outputs, const auto& logit, const auto& slope) {
    using Wide = Accumulator<T>;
    const std::int64_t classes = logits.classes;
    const Softmax<Wide> softmax(classes, logit);
    Wide* const odds = softmax.odds;
    const Wide expected = softmax.top + softmax.expected_gap(classes, logit);
    const auto flat = static_cast<Wide>(-to_log_prob / softmax.total);
    const auto steep = static_cast<Wide>(-to_entropy / softmax.total);
    for_each_element(classes,
                     [=](std::int64_t i) { odds[i] *= flat + (steep * (logit(i) - expected)); });
    odds[label] += static_cast<Wide>(to_log_prob);
    for_each_element(classes,
                     [=](std::int64_t i) { outputs[i] = static_cast<T>(odds[i] * slope(i)); });
  });
}

}  // namespace shardwise::kernels
