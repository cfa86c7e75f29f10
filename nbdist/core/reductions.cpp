// allreduce has three algorithms. All reduce in rank order, so their results are bitwise identical.
//
// - One-shot: each rank publishes its whole payload and reduces those of all ranks. One step, for
//   small payloads.
// - Sliced: the payload is streamed in chunks, and rank r reduces slice r of each. In one step the
//   ranks send it their inputs, and in the next it returns the result in the same buffers.
// - Zero-copy: the payloads are in an arena. Rank r reduces slice r directly from and to all of
//   them.
//
// reduce_scatter is the first half of the sliced algorithm, with slices of whole rows.
#include "collectives.hpp"
#include "memory_order.hpp"
#include "reducers.hpp"

namespace nbdist {
namespace {

// Up to this total, the steps that one-shot saves outweigh reading all ranks' payloads. With two
// ranks it transfers no more than the sliced algorithm.
constexpr size_t kOneShotMaxBytes = 64 << 10;
// From this size, the copies that zero-copy saves outweigh its two extra steps.
constexpr size_t kZeroCopyMinBytes = 24 << 10;
constexpr size_t kCacheLineBytes = 64;

size_t compute_slice_bytes(size_t bytes, int rank_count) {
  return round_up((bytes + rank_count - 1) / rank_count, kCacheLineBytes);
}

// Reduces a range of `local_input` with the same range of each peer, at `get_peer_data(peer)`.
// Writes the result to that range of `output` and, with `send_result`, to every send buffer.
template <class GetPeerData>
void reduce_range(Call& call, Op op, const Payload& local_input, size_t start, size_t byte_count,
                  GetPeerData get_peer_data, const Payload& output, bool send_result) {
  const auto sources = call.sources();
  const auto targets = call.targets();
  local_input.for_each_segment(
      start, byte_count, [&](size_t index, size_t offset, size_t bytes, size_t range_offset) {
        const Array &input = local_input.arrays()[index], &result = output.arrays()[index];
        std::byte* scratch = call.get_scratch_buffer() + range_offset;
        if (!input.contiguous) input.read(offset, bytes, scratch);
        size_t target_count = 0;
        for (int peer = 0; peer < call.size; ++peer) {
          if (peer == call.rank) continue;
          sources[peer] = get_peer_data(peer) + range_offset;
          if (send_result) targets[target_count++] = call.get_send_buffer(peer) + range_offset;
        }
        sources[call.rank] = input.contiguous ? input.get_address(offset) : scratch;
        targets[target_count++] = result.contiguous ? result.get_address(offset) : scratch;
        find_reducer(input.dtype, op)(sources, targets.first(target_count), bytes);
        if (!result.contiguous) result.write(offset, bytes, scratch);
      });
}

// The algorithms of one allreduce call. Each returns false after its first step if the metadata
// differs between ranks.
struct Allreduce {
  Call& call;
  uint64_t fingerprint;
  Op op;
  const Payload &input, &output;

  bool run_buffered(uint64_t metadata) {
    const size_t bytes = input.bytes();
    const bool is_small = bytes <= call.pair_buffer_bytes &&
                          (call.size <= 2 || bytes * call.size <= kOneShotMaxBytes);
    return is_small ? run_one_shot(metadata) : run_sliced(metadata);
  }

  bool run_one_shot(uint64_t metadata) {
    const size_t bytes = input.bytes();
    input.read(0, bytes, call.get_broadcast_send_buffer(bytes));
    if (!call.verify_agreement(fingerprint, metadata)) return false;
    const auto get_peer_data = [&](int peer) {
      return call.get_broadcast_receive_buffer(peer, bytes);
    };
    reduce_range(call, op, input, 0, bytes, get_peer_data, output, false);
    return true;
  }

  bool run_sliced(uint64_t metadata) {
    const size_t slice_bytes =
        std::min(call.pair_buffer_bytes, compute_slice_bytes(input.bytes(), call.size));
    const auto get_peer_data = [&](int peer) { return call.get_receive_buffer(peer); };
    if (!call.verify_agreement(fingerprint, metadata)) return false;
    call.undo_swap();
    for (size_t chunk_offset = 0; chunk_offset < input.bytes();
         chunk_offset += slice_bytes * call.size) {
      for (int peer = 0; peer < call.size; ++peer)
        if (peer != call.rank)
          input.read(chunk_offset + peer * slice_bytes, slice_bytes, call.get_send_buffer(peer));
      call.synchronize();
      reduce_range(call, op, input, chunk_offset + call.rank * slice_bytes, slice_bytes,
                   get_peer_data, output, true);
      call.synchronize();
      for (int peer = 0; peer < call.size; ++peer)
        if (peer != call.rank)
          output.write(chunk_offset + peer * slice_bytes, slice_bytes,
                       call.get_receive_buffer(peer));
    }
    return true;
  }

  bool run_zero_copy(const Arena& arena) {
    const Array& array = input.arrays()[0];
    const size_t offset = array.data - arena.get_partition(call.rank);
    if (!call.verify_agreement(fingerprint, Fingerprint().add(arena.id).add(offset))) return false;
    call.undo_swap();
    const size_t slice_bytes = compute_slice_bytes(array.bytes, call.size);
    const size_t start = std::min(array.bytes, call.rank * slice_bytes);
    for (int peer = 0; peer < call.size; ++peer)
      call.sources()[peer] = call.targets()[peer] = arena.get_partition(peer) + offset + start;
    call.synchronize();  // all ranks have committed: their partitions are valid until the next step
    find_reducer(array.dtype, op)(call.sources(), call.targets().first(call.size),
                                  std::min(slice_bytes, array.bytes - start));
    call.synchronize();
    return true;
  }
};

}  // namespace

void allreduce(Channel& channel, Caller& caller, uint64_t label, const Payload& input,
               const Payload& output, Op op) {
  const uint64_t fingerprint =
      hash_call(Collective::allreduce, label).add(uint64_t(op)).add(input.hash_shapes());
  const auto arrays = input.arrays();
  const bool allows_zero_copy = input.bytes() >= kZeroCopyMinBytes && &input == &output &&
                                arrays.size() == 1 && arrays[0].contiguous;
  const auto arena = allows_zero_copy ? channel.find_arena(arrays[0].data) : nullptr;
  Call call(channel, caller, Collective::allreduce, input.bytes());
  caller.prepare_for_transfer(input.bytes());

  if (arena) {
    Allreduce reduction{call, fingerprint, op, input, output};
    if (!reduction.run_zero_copy(*arena)) reduction.run_buffered(0);
    return;
  }
  run_in_fastest_order(
      input, output, [&](const Payload& source, const Payload& destination, uint64_t metadata) {
        return Allreduce{call, fingerprint, op, source, destination}.run_buffered(metadata);
      });
}

void reduce_scatter(Channel& channel, Caller& caller, uint64_t label, const Payload& input,
                    const Payload& output, Op op) {
  const uint64_t fingerprint =
      hash_call(Collective::reduce_scatter, label).add(uint64_t(op)).add(input.hash_shapes());
  const PerRankPayloads partitions(
      channel.size(), input.arrays().size(), [&](int peer, size_t index) {
        const Array& array = input.arrays()[index];
        const RowPartition partition(array.row_count(), peer, channel.size());
        return array.slice(partition.first_row, partition.row_count);
      });
  Call call(channel, caller, Collective::reduce_scatter, input.bytes());
  caller.prepare_for_transfer(input.bytes());

  const size_t max_bytes = partitions[0].bytes(),
               chunk_bytes = std::min(max_bytes, call.pair_buffer_bytes);
  const auto get_peer_data = [&](int peer) { return call.get_receive_buffer(peer, chunk_bytes); };
  size_t offset = 0;
  do {
    for (int peer = 0; peer < call.size; ++peer)
      if (peer != call.rank)
        partitions[peer].read(offset, chunk_bytes, call.get_send_buffer(peer, chunk_bytes));
    offset == 0 ? void(call.verify_agreement(fingerprint)) : call.synchronize();
    reduce_range(call, op, partitions[call.rank], offset, chunk_bytes, get_peer_data, output,
                 false);
  } while ((offset += chunk_bytes) < max_bytes);
}

}  // namespace nbdist
