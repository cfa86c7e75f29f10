// A channel advances a group of ranks through numbered steps in shared memory.
//
// In each step a rank fills its send buffers, publishes the step id in its header, and waits until
// all ranks have published it. Its receive buffers are then valid until it starts to fill the send
// buffers of the next step.
//
// Each pair of ranks shares two buffers and swaps them at every step, so a rank's send buffer is
// the receive buffer that it has just read. Those lines are in its cache, which makes a transfer up
// to three times as fast as with fixed owners. Headers and broadcast buffers are double-buffered by
// their owner.
//
// docs/protocol.md explains why this is safe when ranks mismatch, fail or abort.
#pragma once

#include <exception>
#include <optional>
#include <span>
#include <vector>

#include "rank_state_table.hpp"

namespace nbdist {

// Small enough to stay in a CPU's cache.
inline constexpr size_t kChunkBytes = 128 << 10;

// Why a call could not complete.
enum class FaultKind {
  mismatch,          // the ranks made different calls; the channel is still synchronized
  peer_exited,       // `ranks` will never arrive
  timeout,           // `ranks` did not arrive before the deadline
  partial_transfer,  // `ranks` exited during the transfer, so the output is undefined
  closed,            // this rank has ended the job, or has aborted an earlier call in it
  busy,              // another thread is in a call on this channel
  stale_thread,      // this thread was started by an earlier job
  forked,            // this process is a fork of the rank
};

// The exception of a failed call. Python turns it into an error message.
struct Fault : std::exception {
  Fault(FaultKind kind, std::vector<int> ranks = {}) : kind(kind), ranks(std::move(ranks)) {}

  FaultKind kind;
  std::vector<int> ranks;
};

// The core's interface to the thread that makes a call.
class Caller {
 public:
  // Lets other threads run, before a long wait or transfer. Idempotent.
  virtual void prepare_to_block() = 0;
  // Throws if the wait has been interrupted.
  virtual void check_interrupt() = 0;
  virtual uint64_t get_native_thread_id() const = 0;

  void prepare_for_transfer(size_t bytes) {
    if (bytes > kChunkBytes) prepare_to_block();
  }

  std::optional<Clock::time_point> deadline;

 protected:
  ~Caller() = default;
};

// Shared memory with one partition of `stride` bytes per rank, which allreduce reduces without
// copying.
struct Arena {
  SharedMemory memory;
  size_t stride;
  uint64_t id;  // equal on all ranks

  std::byte* get_partition(int rank) const { return memory.get() + rank * stride; }
};

// One rank's endpoint of a group's shared memory, with the step state that persists between calls.
class Channel {
 public:
  static size_t get_required_bytes(int rank_count) { return rank_count * sizeof(RankSlot); }

  // `members` are ranks of `state_table` in ascending order, and `rank` is an index into `members`.
  Channel(SharedMemory memory, RankStateTable& state_table, std::vector<int> members, int rank);

  // Identifies the channel in the timeline.
  uint32_t channel_id() const { return channel_id_; }
  int rank() const { return rank_; }
  int size() const { return int(members_.size()); }
  // The index in `members` of a rank of the state table, or -1 if it is not a member.
  int find_member_index(int member) const;
  // The number of calls that this rank has begun in the current job.
  uint64_t call_count() const { return job_id_ == state_table_.job_id() ? call_count_ : 0; }

  // All ranks must call this with the same `memory`, directly after the same collective.
  std::shared_ptr<Arena> add_arena(SharedMemory memory, size_t stride);
  // The arena whose partition for this rank contains `address`, or null.
  std::shared_ptr<Arena> find_arena(const std::byte* address) const;

  // The id of the step in which this rank sleeps without a deadline, or 0. Thread-safe.
  uint64_t blocked_step() const { return blocked_step_; }
  // The indices of the members that have not published `step_id`. Thread-safe.
  std::vector<int> get_absent_ranks(uint64_t step_id) const;
  // The native id of the thread that sleeps in `blocked_step()`, or 0. Thread-safe.
  uint64_t blocked_thread_id() const { return blocked_step_ ? blocked_thread_id_.load() : 0; }

  // Whether all peers have begun this rank's next call. Must not be used during a call.
  bool peers_are_waiting() const;
  // Tells the peers that this rank takes no more steps in this job. Must not be used during a call.
  void abort();

 private:
  friend class Call;

  // A step id is the job id followed by a step counter, so ids of different jobs never match.
  static constexpr int kStepBits = 40;
  static constexpr size_t kTotalPairBufferBytes = 1 << 20;

  // A rank's control data for one step. It is one cache line, and a call with inline data touches
  // no other.
  struct alignas(kCacheLinePairBytes) Header {
    std::atomic<uint64_t> step_id;
    uint64_t fingerprint, metadata;
    std::byte inline_data[40];
  };
  // One rank's region of the channel's shared memory.
  struct RankSlot {
    Header headers[2], initial_header;
    alignas(kCacheLinePairBytes) std::atomic<uint64_t> aborted_step_id;
    alignas(kCacheLinePairBytes) std::byte broadcast_buffers[2][kChunkBytes];
    std::byte pair_buffers[kTotalPairBufferBytes];
  };

  void abort_at_step(uint64_t step_id);

  // Step 0 has a separate header, since a peer in an earlier job may still read the other two.
  Header& get_header(int owner, uint64_t step_id) const {
    return step_id << (64 - kStepBits) ? slots_[owner].headers[step_id & 1]
                                       : slots_[owner].initial_header;
  }

  const SharedMemory memory_;
  RankSlot* const slots_;
  RankStateTable& state_table_;
  const std::vector<int> members_;
  const int rank_;
  const size_t pair_buffer_bytes_;
  const uint32_t channel_id_;
  std::vector<std::weak_ptr<Arena>> arenas_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> targets_;
  std::atomic_flag in_use_;
  std::atomic<uint64_t> blocked_step_ = 0;
  uint64_t job_id_ = 0, step_id_ = 0, call_count_ = 0, undone_swap_count_ = 0;
  bool is_aborted_ = false;
  std::atomic<uint64_t> blocked_thread_id_ = 0;
};

// One rank's side of one collective. It locks the channel for its lifetime.
class Call {
 public:
  // `collective` and this rank's input size `bytes` are only recorded in the timeline.
  Call(Channel& channel, Caller& caller, Collective collective, size_t bytes);
  ~Call();

  // The first step: throws `mismatch` unless all ranks pass the same `fingerprint`. It is the only
  // step that a rank may abort; entering a second step commits it to completing the call. Peers can
  // read `metadata`, which may differ between ranks. Returns whether it is equal on all.
  bool verify_agreement(uint64_t fingerprint, uint64_t metadata = 0);
  uint64_t get_metadata(int source) const {
    return channel_.get_header(source, step_id()).metadata;
  }
  // An uninterruptible step; entering it commits this rank to completing the call.
  void synchronize();
  // Keeps the pair buffers that are in cache. Valid if all ranks call it after a step that used no
  // pair buffer.
  void undo_swap() { ++channel_.undone_swap_count_; }
  void abort() { channel_.abort_at_step(step_id()); }
  // Throws if a peer is known to have aborted the step just completed.
  void check_step_not_aborted() const;
  // Throws if a peer has died or has aborted any step. For waits outside the step protocol.
  void check_peers() const;

  // These hold `pair_buffer_bytes`. Both sides pass the message size `bytes`, since a small message
  // is inlined in the header.
  std::byte* get_send_buffer(int destination, size_t bytes = kChunkBytes) const {
    return get_pair_buffer(rank, destination, step_id() + 1, bytes);
  }
  const std::byte* get_receive_buffer(int source, size_t bytes = kChunkBytes) const {
    return get_pair_buffer(source, rank, step_id(), bytes);
  }
  // These hold kChunkBytes. The sender must not read its message after the step.
  std::byte* get_broadcast_send_buffer(size_t bytes) const {
    return get_broadcast_buffer(rank, step_id() + 1, bytes);
  }
  const std::byte* get_broadcast_receive_buffer(int source, size_t bytes) const {
    return get_broadcast_buffer(source, step_id(), bytes);
  }
  // A pair buffer that no other rank accesses.
  std::byte* get_scratch_buffer() const {
    return channel_.slots_[rank].pair_buffers + rank * pair_buffer_bytes;
  }

  // Preallocated pointer arrays (`size` sources, `size + 1` targets), so that a small call does not
  // allocate.
  std::span<const std::byte*> sources() const { return channel_.sources_; }
  std::span<std::byte*> targets() const { return channel_.targets_; }

  const int rank, size;
  const size_t pair_buffer_bytes;

 private:
  static constexpr size_t kInlineBytes = sizeof(Channel::Header::inline_data);

  // Gives one thread exclusive use of the channel. Throws `busy` instead of blocking.
  struct ChannelLock {
    explicit ChannelLock(std::atomic_flag& in_use);
    ~ChannelLock() { in_use.clear(std::memory_order_release); }
    std::atomic_flag& in_use;
  };

  uint64_t step_id() const { return channel_.step_id_; }
  bool has_arrived(int peer) const {
    return channel_.get_header(peer, step_id()).step_id == step_id();
  }

  std::byte* get_pair_buffer(int source, int destination, uint64_t step_id, size_t bytes) const {
    if (bytes * (size - 1) <= kInlineBytes)
      return channel_.get_header(source, step_id).inline_data +
             (destination - (destination > source)) * bytes;
    if ((step_id + channel_.undone_swap_count_) & 1) std::swap(source, destination);
    return channel_.slots_[source].pair_buffers + destination * pair_buffer_bytes;
  }
  std::byte* get_broadcast_buffer(int source, uint64_t step_id, size_t bytes) const {
    if (size == 2) return get_pair_buffer(source, 1 - source, step_id, bytes);
    if (bytes <= kInlineBytes) return channel_.get_header(source, step_id).inline_data;
    return channel_.slots_[source].broadcast_buffers[step_id & 1];
  }

  void synchronize_job_start();
  void advance_step(bool committed);
  bool have_all_arrived();
  bool spin();
  void sleep(bool committed);
  Clock::time_point record_wait_time();
  bool has_exited(int peer, bool committed) const;
  std::vector<int> find_exited_ranks(bool committed) const;

  Channel& channel_;
  Caller& caller_;
  const ChannelLock lock_;
  Span span_;
  Clock::time_point wait_start_;
  int first_absent_rank_ = 0;
  bool all_committed_ = false;
};

}  // namespace nbdist
