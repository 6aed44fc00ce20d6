// One row of cross-entropy, over one chunk of its logits, with an online softmax.
#pragma once

#include <cmath>

#include "training/training.h"
#include "runtime/vector_math.h"

namespace fxweld::losses {

struct Scores {
  Floats values, slopes;
};

template <typename T>
C10_ALWAYS_INLINE Scores scores_of(const Logits& logits, const T* from, int64_t count) {
  const Floats scaled = unwrap(widen(from, count)) * logits.scale;
  if (!logits.cap) return {scaled, splat(logits.scale)};
  const Floats squashed = hyperbolic_tangent(scaled);
  return {squashed * *logits.cap, (1.f - squashed * squashed) * (logits.scale * *logits.cap)};
}

// Until the last chunk, `loss` holds the target's score.
template <typename T>
void add(const Logits& logits, const T* row, int64_t target, bool is_last, float* statistics,
         float& loss) {
  constexpr int64_t kRun = 1024;
  const int64_t columns = logits.chunk.columns, place = target - logits.first;
  float largest = logits.first ? statistics[0] : std::numeric_limits<float>::lowest();
  float sum = logits.first ? statistics[1] : 0;
  for (int64_t run = 0; run < columns; run += kRun) {
    const int64_t count = std::min(kRun, columns - run), vectors = ceil_div(count, kLanes);
    Floats scores[kRun / kLanes], top = splat(largest), sums = {};
    for (int64_t v = 0; v < vectors; ++v) {
      const int lanes = std::min<int64_t>(kLanes, count - v * kLanes);
      const Floats values = scores_of(logits, row + run + v * kLanes, lanes).values;
      scores[v] = numbered(kEachLane) < lanes ? values : splat(-kInfinity);
      top = larger(top, scores[v]);
    }
    top = fold(top, larger, kEachLane);
    for (int64_t v = 0; v < vectors; ++v) sums += exp_nonpositive(scores[v] - top);
    sum = sum * std::exp(largest - top[0]) + fold(sums, std::plus<>(), kEachLane)[0];
    largest = top[0];
  }
  statistics[0] = largest, statistics[1] = sum;
  if (place >= 0 && place < columns) loss = scores_of(logits, row + place, 1).values[0];
  if (is_last) loss = target == logits.ignored ? 0 : largest - loss + std::log(sum);
}

template <typename T>
void differentiate(const Logits& logits, T* row, int64_t target, const float* statistics,
                   float d_loss) {
  const float largest = statistics[0], reciprocal = 1 / statistics[1];
  const float factor = target == logits.ignored ? 0 : d_loss;
  for (int64_t c = 0; c < logits.chunk.columns; c += kLanes) {
    const int64_t lanes = std::min<int64_t>(kLanes, logits.chunk.columns - c);
    const int place = std::clamp<int64_t>(target - logits.first - c, -1, kLanes);
    const auto [values, slopes] = scores_of(logits, row + c, lanes);
    const Floats chosen = numbered(kEachLane) == place ? splat(1) : Floats{};
    const Floats gradient = (exp_nonpositive(values - largest) * reciprocal - chosen) * slopes * factor;
    narrow(Vec::loadu(&gradient), row + c, lanes);
  }
}

}  // namespace fxweld::losses
