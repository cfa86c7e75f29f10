#include "system.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstring>
#include <system_error>
#include <thread>

#ifdef __x86_64__
#include <emmintrin.h>
#endif
#ifdef __linux__
#include <linux/futex.h>
#include <linux/memfd.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#endif

namespace nbdist {
namespace {

void check_system_call(bool succeeded, const char* message) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), message);
}

struct flock make_byte_lock(int index) {
  struct flock range{};
  range.l_type = F_WRLCK;
  range.l_whence = SEEK_SET;
  range.l_start = index;
  range.l_len = 1;
  return range;
}

bool forked = false;
[[maybe_unused]] const int fork_hook = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

SharedMemory map_file(int fd, size_t offset, size_t bytes) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
  check_system_call(address != MAP_FAILED, "cannot map shared memory");
  return {static_cast<std::byte*>(address), [bytes](std::byte* start) { munmap(start, bytes); }};
}

void lock_byte(int fd, int index) {
  auto range = make_byte_lock(index);
  check_system_call(fcntl(fd, F_SETLK, &range) == 0, "cannot lock shared memory");
}

bool is_locked_by_other_process(int fd, int index) {
  auto range = make_byte_lock(index);
  check_system_call(fcntl(fd, F_GETLK, &range) == 0, "cannot test a lock on shared memory");
  return range.l_type != F_UNLCK;
}

void copy_non_temporal(std::byte* destination, const std::byte* source, size_t bytes) {
  size_t copied_bytes = 0;
#ifdef __x86_64__
  copied_bytes = std::min(bytes, -reinterpret_cast<uintptr_t>(destination) % 64);
  std::memcpy(destination, source, copied_bytes);
  for (; copied_bytes + 64 <= bytes; copied_bytes += 64)
    for (int vector_index = 0; vector_index < 4; ++vector_index)
      _mm_stream_si128(
          reinterpret_cast<__m128i*>(destination + copied_bytes) + vector_index,
          _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + copied_bytes) + vector_index));
  _mm_sfence();
#endif
  std::memcpy(destination + copied_bytes, source + copied_bytes, bytes - copied_bytes);
}

void prefault_pages(std::byte* memory, size_t bytes) {
  for (size_t offset = 0; offset < bytes; offset += 4096)
    static_cast<volatile std::byte*>(memory)[offset] = {};
}

void mark_reclaimable([[maybe_unused]] std::span<std::byte> memory) {
#ifdef MADV_FREE
  // Only whole huge pages, since the system would split one that is partly marked.
  constexpr size_t huge_page_bytes = 2 << 20;
  const auto address = reinterpret_cast<uintptr_t>(memory.data());
  const uintptr_t begin = round_up(address, huge_page_bytes),
                  end = (address + memory.size()) / huge_page_bytes * huge_page_bytes;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_FREE);
#endif
}

// The child shares the descriptor table (CLONE_FILES), so it holds whatever is open when the parent
// dies.
void set_socket_linger([[maybe_unused]] unsigned seconds) {
#if defined(__linux__)
  const pid_t parent = getpid();
  const long child = syscall(SYS_clone, CLONE_FILES, nullptr, nullptr, nullptr, nullptr);
  check_system_call(child >= 0, "cannot start a process");
  if (child > 0) return;
  sigset_t all_signals;
  sigfillset(&all_signals);
  sigprocmask(SIG_BLOCK, &all_signals, nullptr);
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGHUP);
  while (getppid() == parent) sigwaitinfo(&all_signals, nullptr);
  struct stat file_status;  // Close all but sockets, which releases the lock that peers test.
  for (int fd = std::min(sysconf(_SC_OPEN_MAX), 1L << 16); fd-- > 0;)
    if (fstat(fd, &file_status) == 0 && !S_ISSOCK(file_status.st_mode)) close(fd);
  sleep(seconds);
  _exit(0);
#endif
}

bool is_forked_process() { return forked; }

void clear_forked_flag() { forked = false; }

#ifdef __linux__

// A raw system call, since conda builds against a glibc that has no memfd_create wrapper.
int create_memory_file() {
  const int fd = syscall(SYS_memfd_create, "nbdist", MFD_CLOEXEC);
  check_system_call(fd >= 0, "cannot create shared memory");
  return fd;
}

bool copy_process_memory(int pid, void* remote, void* local, size_t bytes,
                         CopyDirection direction) {
  const long call =
      direction == CopyDirection::to_remote ? SYS_process_vm_writev : SYS_process_vm_readv;
  for (size_t offset = 0; offset < bytes;) {  // one call copies at most 2 GiB
    const iovec local_range{static_cast<std::byte*>(local) + offset, bytes - offset},
        remote_range{static_cast<std::byte*>(remote) + offset, bytes - offset};
    const long copied_bytes = syscall(call, pid, &local_range, 1UL, &remote_range, 1UL, 0UL);
    if (copied_bytes <= 0) return false;
    offset += copied_bytes;
  }
  return true;
}

void wait_on_futex(std::atomic<uint32_t>& futex, uint32_t expected,
                   std::chrono::microseconds timeout) {
  const timespec interval{timeout.count() / 1'000'000, timeout.count() % 1'000'000 * 1000};
  syscall(SYS_futex, &futex, FUTEX_WAIT, expected, &interval, nullptr, 0);
}

void wake_futex_waiters(std::atomic<uint32_t>& futex) {
  syscall(SYS_futex, &futex, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

#else

int create_memory_file() { return -1; }

bool copy_process_memory(int, void*, void*, size_t, CopyDirection) { return false; }

// There is no portable inter-process futex, so poll with short sleeps.
void wait_on_futex(std::atomic<uint32_t>& futex, uint32_t expected,
                   std::chrono::microseconds timeout) {
  const auto deadline = Clock::now() + timeout;
  while (futex == expected && Clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::microseconds(500));
}

void wake_futex_waiters(std::atomic<uint32_t>&) {}

#endif

}  // namespace nbdist
