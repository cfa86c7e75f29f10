// allgather and alltoall, in which a rank does not know in advance how many rows its peers send.
//
// A message is a table with the row count of each array, followed by those rows. Each rank passes
// the size of its largest message as the metadata of the first step, from which all ranks derive
// the number of steps. A small message therefore takes one step, including its table. A large one
// is copied directly, after a first step with only the tables.
#include <numeric>

#include "collectives.hpp"
#include "direct_copy.hpp"

namespace nbdist {
namespace {

// `select_rows(peer, array)` returns the first row and the row count to send to `peer`. With
// `is_allgather`, these are the same for every peer.
template <bool is_allgather, class SelectRows>
void exchange_rows(Channel& channel, Caller& caller, uint64_t fingerprint, const Payload& input,
                   Allocator& output, SelectRows select_rows) {
  const int rank_count = channel.size(), message_count = is_allgather ? 1 : rank_count;
  const auto arrays = input.arrays();
  const size_t array_count = arrays.size(), table_bytes = array_count * sizeof(size_t);
  // The received tables, then the sent ones.
  std::vector<size_t> tables((rank_count + message_count) * array_count);
  const auto get_table = [&](int table_index) { return tables.data() + table_index * array_count; };
  const auto wrap_bytes = [](void* data, size_t bytes) {
    return Array{static_cast<std::byte*>(data), bytes, {}, true, {}, {}, bytes >= kLargeArrayBytes};
  };

  const PerRankPayloads sent(message_count, array_count + 1, [&](int peer, size_t index) {
    if (index == 0) return wrap_bytes(get_table(rank_count + peer), table_bytes);
    const auto [first_row, row_count] = select_rows(peer, arrays[index - 1]);
    get_table(rank_count + peer)[index - 1] = row_count;
    return arrays[index - 1].slice(first_row, row_count);
  });
  PerRankPayloads received(rank_count, array_count + 1, [&](int peer, size_t index) {
    return index == 0 ? wrap_bytes(get_table(peer), table_bytes) : wrap_bytes(nullptr, 0);
  });
  size_t local_max_bytes = 0;
  for (int peer = 0; peer < message_count; ++peer)
    local_max_bytes = std::max(local_max_bytes, sent[peer].bytes());

  Call call(channel, caller, is_allgather ? Collective::allgather : Collective::alltoall,
            input.bytes());
  const size_t chunk_bytes = is_allgather ? kChunkBytes : call.pair_buffer_bytes;
  size_t global_max_bytes = local_max_bytes;
  bool is_first_step = true;  // the only one whose message can be inline

  const auto send_range = [&](size_t offset, size_t bytes) {
    const size_t message_bytes = is_first_step ? local_max_bytes : kChunkBytes;
    if (is_allgather)
      return sent[0].read(offset, bytes, call.get_broadcast_send_buffer(message_bytes));
    for (int peer = 0; peer < rank_count; ++peer)
      if (peer != call.rank)
        sent[peer].read(offset, bytes, call.get_send_buffer(peer, message_bytes));
  };
  const auto receive_range = [&](size_t offset, size_t bytes) {
    for (int peer = 0; peer < rank_count; ++peer) {
      if (peer == call.rank) {
        sent[is_allgather ? 0 : peer].copy_to(received[peer], offset, bytes);
        continue;
      }
      const size_t message_bytes = is_first_step ? call.get_metadata(peer) : kChunkBytes;
      received[peer].write(offset, bytes,
                           is_allgather ? call.get_broadcast_receive_buffer(peer, message_bytes)
                                        : call.get_receive_buffer(peer, message_bytes));
    }
  };
  const auto allocate_output = [&] {
    try {
      for (size_t index = 0; index < array_count; ++index) {
        size_t row_count = 0;
        for (int peer = 0; peer < rank_count; ++peer) row_count += get_table(peer)[index];
        std::byte* data = output.allocate(index, row_count);
        for (int peer = 0; peer < rank_count; ++peer) {
          const size_t bytes = get_table(peer)[index] * arrays[index].row_bytes();
          received.replace(peer, index + 1, wrap_bytes(data, bytes));
          data += bytes;
        }
      }
    } catch (...) {
      call.abort();  // no output has been written yet, so aborting corrupts no data
      throw;
    }
    received.update_layout();
    caller.prepare_for_transfer(global_max_bytes);
  };
  const auto prefers_direct_copy = [&](size_t bytes) {
    return array_count == 1 && bytes >= kDirectCopyMinBytes;
  };
  const auto get_offer = [&](int peer) {
    const Array& rows = sent[is_allgather ? 0 : peer].arrays()[1];
    return std::span(rows.get_address(0), rows.bytes);
  };
  const auto read_offer = [&](int peer, const RemoteMemory& memory) {
    const Array& target = received[peer].arrays()[1];
    if (peer != call.rank) return memory.read(target.data);
    if (memory.bytes > 0) target.write(0, memory.bytes, memory.data);
    return true;
  };

  send_range(0, prefers_direct_copy(local_max_bytes) ? table_bytes : chunk_bytes);
  if (!call.verify_agreement(fingerprint, local_max_bytes))
    for (int peer = 0; peer < rank_count; ++peer)
      global_max_bytes = std::max<size_t>(global_max_bytes, call.get_metadata(peer));
  bool is_allocated = prefers_direct_copy(global_max_bytes);
  if (is_allocated) {
    receive_range(0, table_bytes);
    allocate_output();
    if (try_direct_copy(call, arrays[0].contiguous, get_offer, read_offer)) return;
    is_first_step = false;
  }
  for (size_t offset = 0; is_first_step || offset < global_max_bytes; offset += chunk_bytes) {
    if (!is_first_step) {
      send_range(offset, chunk_bytes);
      call.synchronize();
    }
    if (!is_allocated) {
      receive_range(offset, std::min(chunk_bytes, table_bytes - offset));
      if ((is_allocated = offset + chunk_bytes >= table_bytes)) allocate_output();
    }
    if (is_allocated) receive_range(offset, chunk_bytes);
    is_first_step = false;
  }
}

}  // namespace

void allgather(Channel& channel, Caller& caller, uint64_t label, const Payload& input,
               Allocator& output) {
  const auto fingerprint = hash_call(Collective::allgather, label).add(input.hash_shapes(true));
  exchange_rows<true>(channel, caller, fingerprint, input, output, [](int, const Array& array) {
    return std::pair(size_t(0), array.row_count());
  });
}

void alltoall(Channel& channel, Caller& caller, uint64_t label, const Payload& input,
              Allocator& output, std::span<const size_t> splits) {
  const auto fingerprint = hash_call(Collective::alltoall, label).add(input.hash_shapes(true));
  std::vector<size_t> first_rows(splits.size());
  std::exclusive_scan(splits.begin(), splits.end(), first_rows.begin(), size_t(0));
  exchange_rows<false>(channel, caller, fingerprint, input, output,
                       [&](int peer, const Array& array) {
                         if (!splits.empty()) return std::pair(first_rows[peer], splits[peer]);
                         const RowPartition partition(array.row_count(), peer, channel.size());
                         return std::pair(partition.first_row, partition.row_count);
                       });
}

}  // namespace nbdist
