#include "rank_state_table.hpp"

namespace nbdist {

RankStateTable::RankStateTable(SharedMemory memory, int rank, int rank_count,
                               bool is_oversubscribed, std::function<bool(int)> is_alive)
    : memory_(std::move(memory)),
      rank_(rank),
      is_oversubscribed_(is_oversubscribed),
      is_alive_(std::move(is_alive)),
      wake_signal_(*reinterpret_cast<WakeSignal*>(memory_.get())),
      entries_(reinterpret_cast<Entry*>(memory_.get() + sizeof(WakeSignal))),
      excluded_job_ids_(rank_count) {
  // Whoever creates a table is a rank, even a fork of a rank monitor that had loaded the core.
  if (is_forked_process()) clear_forked_flag();
  begin_job(1);
}

void RankStateTable::begin_job(uint64_t job_id, const std::vector<int>& excluded_ranks) {
  for (int rank : excluded_ranks) excluded_job_ids_.at(rank) = job_id;
  job_id_ = job_id;
  publish_state(RankState::running);
}

void RankStateTable::end_job(RankState state) {
  if (is_running() && !is_forked_process()) publish_state(state);
}

void RankStateTable::publish_state(RankState state) {
  is_running_ = state == RankState::running;
  entries_[rank_].job_id_and_state = job_id() << 8 | uint8_t(state);
  wake_sleepers();
}

RankState RankStateTable::get_state(int rank) const {
  const uint64_t entry = entries_[rank].job_id_and_state;
  if (entry >> 8 > job_id() || excluded_job_ids_[rank] == job_id()) return RankState::finished;
  if (entry >> 8 == job_id() && RankState(entry & 0xff) != RankState::running)
    return RankState(entry & 0xff);
  return is_dead(rank) ? RankState::dead : RankState::running;
}

}  // namespace nbdist
