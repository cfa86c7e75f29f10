// The operating system and CPU primitives that the core uses.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

namespace nbdist {

using Clock = std::chrono::steady_clock;

// Two cache lines, since CPUs prefetch them in pairs.
inline constexpr size_t kCacheLinePairBytes = 128;

// Larger than a CPU's cache.
inline constexpr size_t kLargeArrayBytes = 4 << 20;

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

// A zero-initialized mapping that is shared between ranks.
using SharedMemory = std::shared_ptr<std::byte>;

// The mapping stays valid after `fd` is closed.
SharedMemory map_file(int fd, size_t offset, size_t bytes);

// Returns the descriptor of a new anonymous in-memory file, or -1 if the platform has none.
int create_memory_file();

// Locks one byte of a file until this process closes the file or dies. Forks do not inherit it.
void lock_byte(int fd, int index);
bool is_locked_by_other_process(int fd, int index);

// Sleeps while `futex` equals `expected`, for at most `timeout`. May wake spuriously.
void wait_on_futex(std::atomic<uint32_t>& futex, uint32_t expected,
                   std::chrono::microseconds timeout);
void wake_futex_waiters(std::atomic<uint32_t>& futex);

// Keeps this process's sockets open for `seconds` after it dies. Call it on the main thread.
void set_socket_linger(unsigned seconds);

// Whether this process was forked since the core was loaded, or since `clear_forked_flag`.
bool is_forked_process();
void clear_forked_flag();

// Triggers the page faults of a large new allocation now. During a transfer, each fault would stall
// all ranks.
void prefault_pages(std::byte* memory, size_t bytes);

// Lets the operating system take the pages of `memory` when it needs them, until they are written.
void mark_reclaimable(std::span<std::byte> memory);

enum class CopyDirection { from_remote, to_remote };
// Copies between this process and the process `pid`. Returns false if that is not permitted.
bool copy_process_memory(int pid, void* remote, void* local, size_t bytes, CopyDirection direction);

// A copy that bypasses the cache, for a `destination` that will not be read soon.
void copy_non_temporal(std::byte* destination, const std::byte* source, size_t bytes);

inline void pause_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace nbdist
