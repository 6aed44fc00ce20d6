#include "recurrent/recurrent.h"

#include <cmath>

#include "matmul/activations.h"

namespace fxweld {
namespace {

// Fewer vectors of channels than this do not repay waking a thread.
constexpr int64_t kGrain = 32;

// A lane is a channel.
template <typename T>
void convolve(const CausalConv& c, int64_t batch, int64_t first) {
  const int64_t lanes = std::min<int64_t>(kLanes, c.x.size[1] - first);
  const int64_t slots = c.state.size[2], taps = c.weight.size[2];
  const auto channels = [&](const Strided& s, int64_t slot = 0) {
    return widen(s.at<T>(batch, first, slot), lanes, s.stride[1]);
  };
  const auto tap = [&](int64_t t) { return widen(c.weight.at<T>(first, 0, t), lanes, c.weight.stride[0]); };
  T newest[kLanes] = {};
  narrow(c.x_gate.data ? channels(c.x) * channels(c.x_gate) : channels(c.x), newest, lanes);
  Vec sum = widen(newest) * tap(taps - 1);
  for (int64_t t = 0; t < taps - 1; ++t) sum = sum + channels(c.state, slots + 1 - taps + t) * tap(t);
  for (int64_t lane = 0; lane < lanes; ++lane) {
    T carried = newest[lane];
    for (int64_t slot = slots; slot--;) std::swap(carried, *c.state.at<T>(batch, first + lane, slot));
  }
  if (c.bias.data) sum = sum + widen(c.bias.at<T>(first), lanes, c.bias.stride[0]);
  if (c.silu) sum = activations::silu(sum);
  narrow(c.gate.data ? sum * channels(c.gate) : sum, c.out.at<T>(batch, first), lanes);
}

template <typename T>
void read_head(const Strided& s, int64_t batch, int64_t head, std::optional<float> eps, float* to) {
  const int64_t size = s.size[2];
  Floats squares = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Floats own = unwrap(widen(s.at<T>(batch, head, i), std::min<int64_t>(kLanes, size - i), s.stride[2]));
    store(own, to + i), squares += own * own;
  }
  if (!eps) return;
  const float factor = 1 / std::sqrt(fold(squares, std::plus(), kEachLane)[0] + *eps);
  for (int64_t i = 0; i < size; i += kLanes) store(load_as<Floats>(to + i) * factor, to + i);
}

// Calls body(index, lanes). Whole vectors have a call of their own, in which their lanes are a constant.
template <typename Body>
C10_ALWAYS_INLINE void each_vector(int64_t width, Body body) {
  int64_t i = 0;
  for (; (i + 1) * kLanes <= width; ++i) body(i, kLanes);
  if (i * kLanes < width) body(i, width - i * kLanes);
}

// Reads the head's state twice: from memory for what it recalls of the key, then from the cache to update it.
template <typename T>
void update(const GatedDelta& d, int64_t batch, int64_t head) {
  const int64_t heads = d.value.size[1], rows = d.key.size[2], width = d.value.size[2];
  alignas(kCacheLine) float query[kMostStateWidth], key[kMostStateWidth];
  read_head<T>(d.query, batch, head / (heads / d.key.size[1]), d.eps, query);
  read_head<T>(d.key, batch, head / (heads / d.key.size[1]), d.eps, key);
  float g = number(d.g, batch, head), beta = number(d.beta, batch, head);
  if (d.log_rate.data) {
    g += number(d.g_bias, head);
    g = -std::exp(number(d.log_rate, head)) * (g > 20 ? g : std::log1p(std::exp(g)));
  }
  if (d.sigmoid) beta = 1 / (1 + std::exp(-beta));
  const Vec decay(std::exp(g));
  float* const state = d.state + (batch * heads + head) * rows * width;

  Vec delta[kMostStateWidth / kLanes], sums[kMostStateWidth / kLanes];
  each_vector(width, [&](int64_t i, int64_t) { delta[i] = sums[i] = Vec(0.f); });
  for (int64_t k = 0; k < rows; ++k) {
    each_vector(width, [&](int64_t i, int64_t lanes) {
      const float* from = state + k * width + i * kLanes;
      prefetch(from, 2048);
      delta[i] = at::vec::fmadd(widen(from, lanes), Vec(key[k]), delta[i]);
    });
  }
  each_vector(width, [&](int64_t i, int64_t lanes) {
    const Vec value = widen(d.value.at<T>(batch, head, i * kLanes), lanes, d.value.stride[2]);
    delta[i] = (value - delta[i] * decay) * Vec(beta);
  });
  for (int64_t k = 0; k < rows; ++k) {
    each_vector(width, [&](int64_t i, int64_t lanes) {
      float* place = state + k * width + i * kLanes;
      const Vec updated = at::vec::fmadd(delta[i], Vec(key[k]), widen(place, lanes) * decay);
      narrow(updated, place, lanes);
      sums[i] = at::vec::fmadd(updated, Vec(query[k]), sums[i]);
    });
  }
  each_vector(width, [&](int64_t i, int64_t lanes) {
    narrow(sums[i] * Vec(d.scale), d.out.at<T>(batch, head, i * kLanes), lanes);
  });
}

template <typename T>
void update(const SelectiveUpdate& s, int64_t batch, int64_t head) {
  const int64_t heads = s.x.size[1], rows = s.x.size[2], width = s.b.size[2];
  alignas(kCacheLine) float b[kMostStateWidth], c[kMostStateWidth];
  read_head<T>(s.b, batch, head / (heads / s.b.size[1]), {}, b);
  read_head<T>(s.c, batch, head / (heads / s.b.size[1]), {}, c);
  const float rate = number(s.rate, head);
  float last_dt = NAN, decay = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const float dt = number(s.dt, batch, head, row);
    // A head's rows usually have one step.
    if (dt != last_dt) last_dt = dt, decay = std::exp(dt * rate);
    const Vec input(dt * float(*s.x.at<T>(batch, head, row)));
    float* const state = s.state + ((batch * heads + head) * rows + row) * width;
    Floats sum = {};
    each_vector(width, [&](int64_t i, int64_t lanes) {
      float* place = state + i * kLanes;
      prefetch(place, 2048);
      const Vec updated = at::vec::fmadd(widen(b + i * kLanes, lanes), input, widen(place, lanes) * Vec(decay));
      narrow(updated, place, lanes);
      sum += numbered(kEachLane) < int32_t(lanes) ? unwrap(updated * widen(c + i * kLanes, lanes)) : Floats{};
    });
    *s.out.at<T>(batch, head, row) = T(fold(sum, std::plus(), kEachLane)[0]);
  }
}

template <typename Body>
void for_each_head(const Strided& out, Body body) {
  with_type(out.dtype, [&](auto type) {
    parallel_for(out.size[0] * out.size[1], 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) body(type, i / out.size[1], i % out.size[1]);
    });
  });
}

}  // namespace

void run(const CausalConv& c) {
  const int64_t vectors = ceil_div(c.x.size[1], kLanes);
  with_type(c.x.dtype, [&]<typename T>(T) {
    parallel_for(c.x.size[0] * vectors, kGrain, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) convolve<T>(c, i / vectors, i % vectors * kLanes);
    });
  });
}

void run(const GatedDelta& d) {
  for_each_head(d.out, [&]<typename T>(T, int64_t batch, int64_t head) { update<T>(d, batch, head); });
}

void run(const SelectiveUpdate& s) {
  for_each_head(s.out, [&]<typename T>(T, int64_t batch, int64_t head) { update<T>(s, batch, head); });
}

// A head takes all its tokens at once, so its state stays in the core's cache.
void scan(const GatedDelta& first, int64_t tokens, const std::array<int64_t, 6>& bytes) {
  for_each_head(first.out, [&]<typename T>(T, int64_t batch, int64_t head) {
    GatedDelta d = first;
    Strided* const moving[] = {&d.query, &d.key, &d.value, &d.g, &d.beta, &d.out};
    for (int64_t token = 0; token < tokens; ++token) {
      update<T>(d, batch, head);
      for (int i = 0; i < 6; ++i) moving[i]->data = static_cast<char*>(moving[i]->data) + bytes[i];
    }
  });
}

}  // namespace fxweld
