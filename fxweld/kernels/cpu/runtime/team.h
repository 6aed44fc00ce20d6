// One parallel region for a whole plan. Its first thread runs the launches, and posts each parallel
// loop to the others, which spin between loops. The end of a loop is the barrier.
//
// Threads claim a loop's chunks, so the first never waits for one that the system has descheduled,
// unless that one is in the middle of a chunk.
#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>

#include "runtime/runtime.h"

namespace fxweld {

class Team {
 public:
  // The team that this thread leads, if any.
  static inline thread_local Team* led = nullptr;

  static void run(const std::function<void()>& work) {
    Team team(thread_count());
    parallel_for(team.size, 1, [&](int64_t thread, int64_t) {
      if (thread) return team.serve();
      struct Leading {
        explicit Leading(Team& team) { led = &team; }
        ~Leading() { led->is_over.store(true, std::memory_order_release), led = nullptr; }
      } leading(team);
      work();
    });
  }

  void share(int64_t total, int64_t grain, const std::function<void(int64_t, int64_t)>& loop) {
    const int64_t wanted = std::min(size, (total + grain - 1) / std::max<int64_t>(grain, 1));
    if (wanted < 2) return total > 0 ? loop(0, total) : void();
    body = &loop, count = total, chunks = wanted;
    unfinished.store(wanted, std::memory_order_relaxed);
    unclaimed.store(wanted, std::memory_order_release);
    while (run_chunk()) {
    }
    for (int spins = 0; unfinished.load(std::memory_order_acquire);) wait(++spins);
  }

 private:
  // After this many spins, a thread offers its core to any other that is waiting for one.
  static constexpr int kSpins = 256;

  const int64_t size;
  const std::function<void(int64_t, int64_t)>* body = nullptr;
  int64_t count = 0, chunks = 0;
  alignas(64) std::atomic<int64_t> unclaimed = 0;
  std::atomic<bool> is_over = false;
  alignas(64) std::atomic<int64_t> unfinished = 0;

  explicit Team(int64_t size) : size(size) {}

  bool run_chunk() {
    int64_t left = unclaimed.load(std::memory_order_relaxed);
    do {
      if (!left) return false;
    } while (!unclaimed.compare_exchange_weak(left, left - 1, std::memory_order_acquire));
    // The loop cannot end before this chunk does, so its description is stable.
    const int64_t chunk = chunks - left;
    (*body)(chunk * count / chunks, (chunk + 1) * count / chunks);
    unfinished.fetch_sub(1, std::memory_order_release);
    return true;
  }

  void serve() {
    for (int spins = 0; !is_over.load(std::memory_order_acquire);) {
      run_chunk() ? void(spins = 0) : wait(++spins);
    }
  }

  static void wait(int spins) {
    if (spins % kSpins == 0) return void(sched_yield());
#if defined(__aarch64__)
    asm volatile("yield");
#elif defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
};

}  // namespace fxweld
