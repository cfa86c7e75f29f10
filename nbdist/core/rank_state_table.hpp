// Per-host shared state, from which a waiting rank learns that a peer will never arrive.
#pragma once

#include <functional>
#include <vector>

#include "timeline.hpp"

namespace nbdist {

// A rank's state relative to this rank's job. A rank that has not begun the job yet is `running`.
enum class RankState : uint8_t { running, finished, failed, interrupted, deadlocked, dead };

// One rank's view of the shared table that holds each local rank's job id and state.
class RankStateTable {
 public:
  static size_t get_required_bytes(int rank_count) {
    return sizeof(WakeSignal) + rank_count * sizeof(Entry);
  }

  // Ranks start as running in job 1. `is_oversubscribed` means that ranks outnumber CPUs.
  RankStateTable(SharedMemory memory, int rank, int rank_count, bool is_oversubscribed,
                 std::function<bool(int)> is_alive);

  // Each cell is one job, and `job_id` must increase. `excluded_ranks` do not run the job, and
  // count as finished.
  void begin_job(uint64_t job_id, const std::vector<int>& excluded_ranks = {});
  void end_job(RankState state);
  RankState get_state(int rank) const;
  bool is_dead(int rank) const { return rank != rank_ && !is_alive_(rank); }

  uint64_t job_id() const { return job_id_.load(std::memory_order_relaxed); }
  bool is_running() const { return is_running_.load(std::memory_order_relaxed); }
  bool is_oversubscribed() const { return is_oversubscribed_; }
  Timeline& timeline() { return timeline_; }

  // Sleeps until `wake_sleepers` is called or `timeout` expires, unless `is_ready()`. Whoever makes
  // `is_ready()` true must use a sequentially consistent store or fence, then call `wake_sleepers`.
  template <class Predicate>
  void sleep_unless(Predicate is_ready, std::chrono::microseconds timeout) {
    ++wake_signal_.sleeper_count;
    const uint32_t expected = wake_signal_.generation;
    if (!is_ready()) wait_on_futex(wake_signal_.generation, expected, timeout);
    --wake_signal_.sleeper_count;
  }

  void wake_sleepers() {
    if (wake_signal_.sleeper_count == 0) return;
    ++wake_signal_.generation;
    wake_futex_waiters(wake_signal_.generation);
  }

 private:
  // The futex on which all ranks of a host sleep. Each wake-up increments `generation`.
  struct alignas(kCacheLinePairBytes) WakeSignal {
    std::atomic<uint32_t> generation, sleeper_count;
  };
  // One rank's row: the job id in the upper 56 bits, the RankState in the lower 8.
  struct alignas(kCacheLinePairBytes) Entry {
    std::atomic<uint64_t> job_id_and_state;
  };

  void publish_state(RankState state);

  const SharedMemory memory_;
  const int rank_;
  const bool is_oversubscribed_;
  const std::function<bool(int)> is_alive_;
  WakeSignal& wake_signal_;
  Entry* const entries_;
  // For each rank, the last job from which it was excluded.
  std::vector<std::atomic<uint64_t>> excluded_job_ids_;
  std::atomic<uint64_t> job_id_ = 0;
  std::atomic<bool> is_running_ = false;
  Timeline timeline_;
};

}  // namespace nbdist
