// Shares the units of a pass among the threads.
#pragma once

#include <atomic>
#include <vector>

#include "runtime/simd.h"

namespace fxweld {

// Each thread walks its own stretch of the units, and then helps with the others'. Otherwise a
// thread that starts late, or shares its core, would hold up all the rest.
template <typename Body>
void share_out(int64_t units, int64_t grain, Body body) {
  struct alignas(kCacheLine) Stretch {
    std::atomic<int64_t> next;
    int64_t end;
  };
  const int64_t workers = std::min(thread_count(), ceil_div(units, grain));
  std::vector<Stretch> stretches(workers);
  for (int64_t w = 0; w < workers; ++w) {
    stretches[w].next = w * units / workers, stretches[w].end = (w + 1) * units / workers;
  }
  parallel_for(workers, 1, [&](int64_t own, int64_t) {
    for (int64_t w = own; w < own + workers; ++w) {
      Stretch& stretch = stretches[w % workers];
      for (int64_t unit; stretch.next < stretch.end && (unit = stretch.next++) < stretch.end;) body(unit);
    }
  });
}

}  // namespace fxweld
