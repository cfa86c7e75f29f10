#include "direct_copy.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace nbdist {
namespace {

// Set once a peer has been inaccessible, since a security module may log each attempt.
std::atomic<bool> is_access_denied = false;

bool is_accessible(const RemoteMemory& memory) {
  uint64_t token = 0;
  const bool is_read = copy_process_memory(memory.pid, memory.token_address, &token, sizeof(token),
                                           CopyDirection::from_remote);
  if (!is_read || token != memory.token) is_access_denied = true;
  return !is_access_denied;
}

}  // namespace

bool RemoteMemory::read(std::byte* destination) const {
  return is_accessible(*this) &&
         copy_process_memory(pid, data, destination, bytes, CopyDirection::from_remote);
}

bool RemoteMemory::write(size_t offset, size_t byte_count, const std::byte* source) const {
  return is_accessible(*this) &&
         copy_process_memory(pid, data + offset, const_cast<std::byte*>(source), byte_count,
                             CopyDirection::to_remote);
}

bool try_direct_copy(Call& call, bool is_eligible,
                     const std::function<std::span<std::byte>(int)>& get_offer,
                     const std::function<bool(int, const RemoteMemory&)>& copy) {
  const int pid = is_eligible && !is_access_denied ? getpid() : 0;
  uint64_t token = Clock::now().time_since_epoch().count();
  std::vector<RemoteMemory> offers(call.size);
  for (int peer = 0; peer < call.size; ++peer) {
    const auto memory = get_offer(peer);
    offers[peer] = {memory.data(), memory.size(), pid, token, &token};
    if (peer != call.rank)
      std::memcpy(call.get_send_buffer(peer, sizeof(RemoteMemory)), &offers[peer],
                  sizeof(RemoteMemory));
  }
  call.synchronize();
  for (int peer = 0; peer < call.size; ++peer)
    if (peer != call.rank)
      std::memcpy(&offers[peer], call.get_receive_buffer(peer, sizeof(RemoteMemory)),
                  sizeof(RemoteMemory));
  if (!std::ranges::all_of(offers, &RemoteMemory::pid)) return false;

  bool has_succeeded = true;
  // Each rank starts at its successor, so that they do not all lock the same rank's pages.
  for (int distance = 1; distance <= call.size && has_succeeded; ++distance) {
    const int peer = (call.rank + distance) % call.size;
    has_succeeded = copy(peer, offers[peer]);
  }
  *call.get_broadcast_send_buffer(1) = std::byte(has_succeeded);
  call.synchronize();  // no rank accesses an offer after this
  for (int peer = 0; peer < call.size; ++peer)
    if (peer != call.rank) has_succeeded &= bool(*call.get_broadcast_receive_buffer(peer, 1));
  return has_succeeded;
}

}  // namespace nbdist
