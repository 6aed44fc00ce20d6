// Shares the units of a pass among the threads.
#pragma once

#include <atomic>
#include <vector>

#include "runtime/simd.h"

namespace fxweld {

// Each thread walks its own range of the units, and then helps with the others'. Otherwise a
// thread that starts late, or shares its core, would hold up all the rest.
template <typename Body>
void work_stealing_for(int64_t units, int64_t grain, Body body) {
  struct alignas(kCacheLine) Range {
    std::atomic<int64_t> next;
    int64_t end;
  };
  const int64_t workers = std::min(thread_count(), ceil_div(units, grain));
  std::vector<Range> ranges(workers);
  for (int64_t w = 0; w < workers; ++w) {
    ranges[w].next = w * units / workers, ranges[w].end = (w + 1) * units / workers;
  }
  parallel_for(workers, 1, [&](int64_t own, int64_t) {
    for (int64_t w = own; w < own + workers; ++w) {
      Range& range = ranges[w % workers];
      for (int64_t unit; range.next < range.end && (unit = range.next++) < range.end;) body(unit);
    }
  });
}

}  // namespace fxweld
