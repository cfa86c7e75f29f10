// Per-rank profiling data of collectives, in private memory.
#pragma once

#include <algorithm>
#include <mutex>
#include <string_view>
#include <vector>

#include "system.hpp"

namespace nbdist {

enum class Collective : uint8_t {
  barrier,
  broadcast,
  allreduce,
  reduce_scatter,
  allgather,
  alltoall
};

inline constexpr std::string_view kCollectiveNames[] = {"barrier",        "broadcast", "allreduce",
                                                        "reduce_scatter", "allgather", "alltoall"};

using Seconds = std::chrono::duration<float>;

// The timing and size of one collective call.
struct Span {
  Clock::time_point begin;  // the ranks of a host share this clock
  Seconds duration, wait_time;
  uint64_t bytes;
  uint32_t channel_id;
  uint16_t group_size;
  Collective collective;
};

// A thread-safe ring buffer of the latest spans, and the total wait time of all calls.
class Timeline {
 public:
  static constexpr size_t kCapacity = 1 << 15;

  void record(const Span& span) {
    const std::lock_guard lock(mutex_);
    ring_buffer_[recorded_count_++ % kCapacity] = span;
  }

  // The result is unordered.
  std::vector<Span> get_spans() const {
    const std::lock_guard lock(mutex_);
    return {ring_buffer_.begin(), ring_buffer_.begin() + std::min(recorded_count_, kCapacity)};
  }

  void add_wait_time(Clock::duration duration) { wait_ticks_ += duration.count(); }
  Clock::duration wait_time() const { return Clock::duration(wait_ticks_); }

 private:
  mutable std::mutex mutex_;
  std::vector<Span> ring_buffer_ = std::vector<Span>(kCapacity);
  size_t recorded_count_ = 0;
  std::atomic<Clock::rep> wait_ticks_ = 0;
};

}  // namespace nbdist
