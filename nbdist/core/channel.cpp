#include "channel.hpp"

#include <algorithm>
#include <thread>
#include <utility>

namespace nbdist {
namespace {

using namespace std::chrono_literals;

constexpr int kSpinCount = 200;           // a few microseconds
constexpr auto kYieldDuration = 300us;    // several times the cost of sleeping and being woken
constexpr auto kPollInterval = 20'000us;  // for deaths and signals, which wake no sleeper
// A smaller call that does not wait takes microseconds, too little to justify a second clock read.
constexpr size_t kTimingThresholdBytes = 64 << 10;

std::atomic<uint32_t> next_channel_id = 0;

}  // namespace

Channel::Channel(SharedMemory memory, RankStateTable& state_table, std::vector<int> members,
                 int rank)
    : memory_(std::move(memory)),
      slots_(reinterpret_cast<RankSlot*>(memory_.get())),
      state_table_(state_table),
      members_(std::move(members)),
      rank_(rank),
      pair_buffer_bytes_(std::min(
          kChunkBytes, kTotalPairBufferBytes / size() / kCacheLinePairBytes * kCacheLinePairBytes)),
      channel_id_(next_channel_id++),
      sources_(size()),
      targets_(size() + 1) {}

int Channel::find_member_index(int member) const {
  const auto found = std::ranges::lower_bound(members_, member);
  return found != members_.end() && *found == member ? found - members_.begin() : -1;
}

std::shared_ptr<Arena> Channel::add_arena(SharedMemory memory, size_t stride) {
  std::erase_if(arenas_, [](auto& arena) { return arena.expired(); });
  auto arena = std::make_shared<Arena>(Arena{std::move(memory), stride, step_id_});
  arenas_.push_back(arena);
  return arena;
}

std::shared_ptr<Arena> Channel::find_arena(const std::byte* address) const {
  for (auto& candidate : arenas_) {
    auto arena = candidate.lock();
    if (arena && arena->get_partition(rank_) <= address &&
        address < arena->get_partition(rank_ + 1))
      return arena;
  }
  return nullptr;
}

std::vector<int> Channel::get_absent_ranks(uint64_t step_id) const {
  std::vector<int> ranks;
  for (int peer = 0; peer < size(); ++peer)
    if (get_header(peer, step_id).step_id != step_id) ranks.push_back(peer);
  return ranks;
}

bool Channel::peers_are_waiting() const {
  return get_absent_ranks(job_id_ == state_table_.job_id() ? step_id_ + 1
                                                           : state_table_.job_id() << kStepBits)
             .size() == 1;
}

void Channel::abort() {
  if (job_id_ != state_table_.job_id()) {
    job_id_ = state_table_.job_id();
    step_id_ = job_id_ << kStepBits;
    call_count_ = 0;
  } else if (is_aborted_) {
    return;
  }
  abort_at_step(step_id_ + 1);  // the last step that it completed remains valid
}

void Channel::abort_at_step(uint64_t step_id) {
  is_aborted_ = true;
  slots_[rank_].aborted_step_id = step_id;
  state_table_.wake_sleepers();
}

Call::ChannelLock::ChannelLock(std::atomic_flag& in_use) : in_use(in_use) {
  if (is_forked_process()) throw Fault(FaultKind::forked);
  if (in_use.test_and_set(std::memory_order_acquire)) throw Fault(FaultKind::busy);
}

Call::Call(Channel& channel, Caller& caller, Collective collective, size_t bytes)
    : rank(channel.rank()),
      size(channel.size()),
      pair_buffer_bytes(channel.pair_buffer_bytes_),
      channel_(channel),
      caller_(caller),
      lock_(channel.in_use_),
      span_{{}, {}, {}, bytes, channel.channel_id_, uint16_t(size), collective} {
  if (!channel.state_table_.is_running()) throw Fault(FaultKind::closed);
  if (channel.job_id_ != channel.state_table_.job_id()) synchronize_job_start();
  if (channel.is_aborted_) throw Fault(FaultKind::closed);
  ++channel.call_count_;
}

Call::~Call() {
  if (span_.begin == Clock::time_point()) return;
  if (span_.wait_time.count() > 0 || span_.bytes > kTimingThresholdBytes)
    span_.duration = Clock::now() - span_.begin;
  channel_.state_table_.timeline().record(span_);
}

// The previous job may have ended at any step. An empty step 0 proves that all ranks have left it.
void Call::synchronize_job_start() {
  channel_.job_id_ = channel_.state_table_.job_id();
  channel_.step_id_ = (channel_.job_id_ << Channel::kStepBits) - 1;
  channel_.call_count_ = channel_.undone_swap_count_ = 0;
  channel_.is_aborted_ = false;
  advance_step(false);
}

bool Call::verify_agreement(uint64_t fingerprint, uint64_t metadata) {
  auto& local_header = channel_.get_header(rank, step_id() + 1);
  local_header.fingerprint = fingerprint;
  local_header.metadata = metadata;
  advance_step(false);
  bool is_metadata_equal = true;
  for (int peer = 0; peer < size; ++peer) {
    if (peer == rank) continue;  // a peer's read may have evicted the line from our cache
    const auto& header = channel_.get_header(peer, step_id());
    if (header.fingerprint != fingerprint) throw Fault(FaultKind::mismatch);
    is_metadata_equal &= header.metadata == metadata;
  }
  return is_metadata_equal;
}

void Call::synchronize() {
  advance_step(true);
  all_committed_ = true;
}

void Call::check_step_not_aborted() const {
  for (int peer = 0; peer < size; ++peer)
    if (channel_.slots_[peer].aborted_step_id == step_id())
      throw Fault(FaultKind::peer_exited, {peer});
}

void Call::check_peers() const {
  for (int peer = 0; peer < size; ++peer)
    if (has_exited(peer, true)) throw Fault(FaultKind::partial_transfer, {peer});
}

void Call::advance_step(bool committed) {
  ++channel_.step_id_;
  channel_.get_header(rank, step_id()).step_id = step_id();
  first_absent_rank_ = 0;
  // Read the clock here, to overlap it with the propagation of the step ids between CPUs.
  if (span_.begin == Clock::time_point()) span_.begin = Clock::now();
  // The last rank to arrive is guaranteed to see all step ids, so only it must wake the sleepers.
  if (have_all_arrived()) return channel_.state_table_.wake_sleepers();
  if (spin()) return;
  if (!caller_.deadline) {
    channel_.blocked_thread_id_ = caller_.get_native_thread_id();  // before the step is published
    channel_.blocked_step_ = step_id();
  }
  try {
    sleep(committed);
    channel_.blocked_step_ = 0;
  } catch (...) {
    channel_.blocked_step_ = 0;
    abort();
    throw;
  }
}

bool Call::have_all_arrived() {
  while (first_absent_rank_ < size &&
         (first_absent_rank_ == rank || has_arrived(first_absent_rank_)))
    ++first_absent_rank_;
  return first_absent_rank_ == size;
}

bool Call::spin() {
  for (int remaining_spins = channel_.state_table_.is_oversubscribed() ? 0 : kSpinCount;
       remaining_spins > 0; --remaining_spins) {
    pause_cpu();
    if (have_all_arrived()) return true;
  }
  caller_.prepare_to_block();
  // Yield, since the peer may be waiting to run on this CPU.
  wait_start_ = Clock::now();
  for (const auto deadline = wait_start_ + kYieldDuration;;) {
    std::this_thread::yield();
    const bool is_expired = record_wait_time() > deadline;
    if (have_all_arrived() || is_expired) return have_all_arrived();
  }
}

// Called repeatedly during a wait, so that a wait in progress is visible. Returns the current time.
Clock::time_point Call::record_wait_time() {
  const auto now = Clock::now();
  const auto wait_time = now - std::exchange(wait_start_, now);
  span_.wait_time += wait_time;
  channel_.state_table_.timeline().add_wait_time(wait_time);
  return now;
}

void Call::sleep(bool committed) {
  RankStateTable& state_table = channel_.state_table_;
  const auto has_job_ended = [&] {  // ended by another thread of this rank
    return !committed && (!state_table.is_running() || state_table.job_id() != channel_.job_id_);
  };
  for (;;) {
    std::vector<int> exited_ranks;
    state_table.sleep_unless(
        [&] {
          return have_all_arrived() || has_job_ended() ||
                 !(exited_ranks = find_exited_ranks(committed)).empty();
        },
        kPollInterval);
    record_wait_time();
    if (have_all_arrived()) return;
    if (!committed) caller_.check_interrupt();
    if (has_job_ended()) throw Fault(FaultKind::closed);
    if (!exited_ranks.empty())
      throw Fault(all_committed_ ? FaultKind::partial_transfer : FaultKind::peer_exited,
                  exited_ranks);
    if (!committed && caller_.deadline && Clock::now() > *caller_.deadline)
      if (auto absent_ranks = channel_.get_absent_ranks(step_id()); !absent_ranks.empty())
        throw Fault(FaultKind::timeout, absent_ranks);
  }
}

// A peer that has entered this call will complete or abort it, even if its job has ended.
bool Call::has_exited(int peer, bool committed) const {
  const int member = channel_.members_[peer];
  return channel_.slots_[peer].aborted_step_id >> Channel::kStepBits >= channel_.job_id_ ||
         (committed ? channel_.state_table_.is_dead(member)
                    : channel_.state_table_.get_state(member) != RankState::running);
}

std::vector<int> Call::find_exited_ranks(bool committed) const {
  auto ranks = channel_.get_absent_ranks(step_id());
  // Check `has_arrived` again: the peer may have published the step id just before it exited.
  std::erase_if(ranks, [&](int peer) { return !has_exited(peer, committed) || has_arrived(peer); });
  return ranks;
}

}  // namespace nbdist
