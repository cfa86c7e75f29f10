// The collectives. `label` is a hash of any other state that must match across ranks. All may throw
// Fault.
#pragma once

#include "channel.hpp"
#include "payload.hpp"

namespace nbdist {

inline Fingerprint hash_call(Collective collective, uint64_t label) {
  return Fingerprint().add(uint64_t(collective)).add(label);
}

inline void barrier(Channel& channel, Caller& caller, uint64_t label) {
  Call call(channel, caller, Collective::barrier, 0);
  call.verify_agreement(hash_call(Collective::barrier, label));
  call.undo_swap();
  call.check_step_not_aborted();  // or a late rank would pass a barrier that has timed out
}

// In broadcast and allreduce, `output` has the dtypes and shapes of `input`, and may be the same
// payload. No two of its elements may share memory. Every dtype must have a reducer for `op`.
void broadcast(Channel& channel, Caller& caller, uint64_t label, const Payload& input,
               const Payload& output, int root);
void allreduce(Channel& channel, Caller& caller, uint64_t label, const Payload& input,
               const Payload& output, Op op);

// The rows of `rank` in an even split. The first `total_rows % rank_count` ranks get one extra row.
struct RowPartition {
  RowPartition(size_t total_rows, int rank, int rank_count)
      : first_row(total_rows / rank_count * rank + std::min<size_t>(rank, total_rows % rank_count)),
        row_count(total_rows / rank_count + (size_t(rank) < total_rows % rank_count)) {}
  size_t first_row, row_count;
};

// `output` is contiguous, and has this rank's RowPartition of each array.
void reduce_scatter(Channel& channel, Caller& caller, uint64_t label, const Payload& input,
                    const Payload& output, Op op);

// Allocates the output of allgather and alltoall once the ranks have exchanged their row counts.
class Allocator {
 public:
  // Returns the memory of a contiguous array like input array `index`, but with `row_count` rows.
  virtual std::byte* allocate(size_t index, size_t row_count) = 0;

 protected:
  ~Allocator() = default;
};

// allgather and alltoall concatenate the received rows in rank order. `splits` is the row count for
// each rank, or empty for an even split.
void allgather(Channel& channel, Caller& caller, uint64_t label, const Payload& input,
               Allocator& output);
void alltoall(Channel& channel, Caller& caller, uint64_t label, const Payload& input,
              Allocator& output, std::span<const size_t> splits);

}  // namespace nbdist
