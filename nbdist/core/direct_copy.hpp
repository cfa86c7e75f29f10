// Large messages are copied once, by the operating system, between the ranks' own arrays.
#pragma once

#include <functional>

#include "channel.hpp"

namespace nbdist {

// From this size, the copy that is saved outweighs the system calls and the two extra steps.
inline constexpr size_t kDirectCopyMinBytes = 256 << 10;

// A range of one rank's memory, which another may access while `try_direct_copy` runs.
struct RemoteMemory {
  // These return false if the operating system refuses. `offset` is relative to `data`.
  bool read(std::byte* destination) const;
  bool write(size_t offset, size_t byte_count, const std::byte* source) const;

  std::byte* data;
  size_t bytes;
  int pid;
  // A value in that process. In another pid namespace, `pid` would name a different process.
  uint64_t token;
  uint64_t* token_address;
};

// Two committed steps. In the first, each rank offers each peer the memory `get_offer(peer)`. Then
// it calls `copy(peer, offer)` with each rank's offer, including its own. Returns false, on all
// ranks, if any is not `is_eligible` or any `copy` returned false.
bool try_direct_copy(Call& call, bool is_eligible,
                     const std::function<std::span<std::byte>(int)>& get_offer,
                     const std::function<bool(int, const RemoteMemory&)>& copy);

}  // namespace nbdist
