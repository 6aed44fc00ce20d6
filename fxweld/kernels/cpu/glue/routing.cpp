// Chooses each token's experts, sorts the tokens by expert, and adds the experts' rows up again.
#include <cmath>
#include <numeric>
#include <vector>

#include "glue/glue.h"
#include "runtime/simd.h"

namespace fxweld {
namespace {

// Fewer elements than this do not repay waking a thread.
constexpr int64_t kGrain = 16384;

void for_each_row(int64_t rows, int64_t work, const std::function<void(int64_t)>& body) {
  parallel_for(rows, ceil_div(kGrain, work + 1), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
}

struct Choice {
  float logit;
  int64_t expert;

  // The better one comes first, and a NaN is the best.
  bool operator<(const Choice& other) const {
    return logit > other.logit || (std::isnan(logit) && !std::isnan(other.logit));
  }
};

// Logits of 16 bits often tie. These algorithms break a tie as `torch.topk` does on a CPU.
void put_best_first(std::vector<Choice>& all, int64_t count) {
  if (std::ssize(all) >= 64 * count) return std::partial_sort(all.begin(), all.begin() + count, all.end());
  std::nth_element(all.begin(), all.begin() + count - 1, all.end());
  std::sort(all.begin(), all.begin() + count - 1);
}

}  // namespace

void run(const Route& r) {
  const int64_t experts = r.logits.size[1], count = r.ids.size[1];
  for_each_row(r.logits.size[0], 16 * experts, [&](int64_t token) {
    std::vector<Choice> all(experts);
    for (int64_t e = 0; e < experts; ++e) all[e] = {number(r.logits, token, e), e};
    put_best_first(all, count);
    const auto share = [&](int64_t place) { return std::exp(all[place].logit - all[0].logit); };
    double total = 0;
    for (int64_t i = 0; i < (r.normalize ? count : experts); ++i) total += share(i);
    for (int64_t i = 0; i < count; ++i) {
      *r.ids.at<int64_t>(token, i) = all[i].expert;
      with_type(r.weights.dtype, [&]<typename T>(T) { *r.weights.at<T>(token, i) = T(float(share(i) / total)); });
    }
  });
}

void run(const Dispatch& d) {
  const int64_t count = d.ids.size[0], width = d.x.size[1];
  const std::span order(d.order.at<int64_t>(0), count), sorted(d.sorted.at<int64_t>(0), count);
  const auto id_of = [&](int64_t choice) { return *d.ids.at<int64_t>(choice); };
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t choice) { return std::pair(id_of(choice), choice); });
  std::ranges::transform(order, sorted.begin(), id_of);
  for (int64_t e = 0; e < d.offsets.size[0]; ++e) {
    *d.offsets.at<int32_t>(e) = std::ranges::upper_bound(sorted, e) - std::ranges::lower_bound(sorted, 0);
  }
  with_type(d.x.dtype, [&]<typename T>(T) {
    for_each_row(count, width, [&](int64_t row) {
      const T* from = d.x.at<T>(order[row] / (count / d.x.size[0]));
      if (d.x.stride[1] == 1) return void(std::copy_n(from, width, d.rows.at<T>(row)));
      for (int64_t i = 0; i < width; ++i) *d.rows.at<T>(row, i) = from[i * d.x.stride[1]];
    });
  });
}

void run(const Combine& c) {
  const int64_t count = c.weights.size[1], width = c.rows.size[1];
  with_type(c.rows.dtype, [&]<typename T>(T) {
    for_each_row(c.weights.size[0], count * width, [&](int64_t token) {
      for (int64_t column = 0; column < width; column += kLanes) {
        const int64_t lanes = std::min<int64_t>(kLanes, width - column);
        Vec sum(0.f);
        for (int64_t i = 0; i < count; ++i) {
          const int64_t row = c.places[token * count + i];
          if (row < 0) continue;
          const Vec values = widen(c.rows.at<T>(row, column), lanes, c.rows.stride[1]);
          sum = at::vec::fmadd(values, Vec(number(c.weights, token, i)), sum);
        }
        narrow(sum, c.out.at<T>(token, column), lanes);
      }
    });
  });
}

}  // namespace fxweld
