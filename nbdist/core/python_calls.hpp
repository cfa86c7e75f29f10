// The collectives on Python objects. Each returns None, without communicating, if it does not
// support its arguments; Python then converts them or raises an error. _native.pyi documents `out`.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <optional>
#include <string_view>

#include "channel.hpp"

namespace nbdist::python {

using nanobind::handle, nanobind::object, std::string_view;

void set_stale_threads(std::vector<unsigned long> native_ids);
void check_thread_allowed();

// Synchronizes the ranks of a call whose data Python transfers outside the channel.
struct TransferGuard {
  std::function<void()> synchronize, check_peers;
};
bool run_guarded_transfer(Channel& channel, string_view name, size_t bytes, string_view label,
                          uint64_t metadata, handle transfer);

void reduce_arrays(handle sources, handle target, handle op);

bool barrier(Channel& channel, string_view label, std::optional<double> timeout);
object broadcast(Channel& channel, handle x, handle root, handle inplace, string_view label);
object allreduce(Channel& channel, handle x, handle op, handle inplace, string_view label);
object reduce_scatter(Channel& channel, handle x, handle op, string_view label, handle out);
object allgather(Channel& channel, handle x, string_view label, handle out);
object alltoall(Channel& channel, handle x, handle splits, string_view label, handle out);

}  // namespace nbdist::python
