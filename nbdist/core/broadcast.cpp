// The root streams its payload in chunks, writing one while the other ranks read the previous one.
#include "collectives.hpp"
#include "direct_copy.hpp"
#include "memory_order.hpp"

namespace nbdist {
namespace {

// Each rank reads the root's array. An otherwise idle root writes half of it to its only peer. With
// more peers it must not, since one's death makes the others return, and free their arrays.
bool try_direct_broadcast(Call& call, const Array& source, const Array& destination, int root) {
  const bool is_root = call.rank == root, is_inplace = source.data == destination.data;
  const Array& array = is_root ? source : destination;
  const size_t read_bytes = is_root && is_inplace && call.size == 2 ? array.bytes / 2 : array.bytes;
  return try_direct_copy(
      call, array.contiguous, [&](int) { return std::span(array.data, read_bytes); },
      [&](int peer, const RemoteMemory& memory) {
        if (!is_root) return peer != root || memory.read(destination.data);
        if (peer == root && !is_inplace) destination.write(0, source.bytes, source.data);
        return peer == root || read_bytes == source.bytes ||
               memory.write(read_bytes, source.bytes - read_bytes, source.data + read_bytes);
      });
}

}  // namespace

void broadcast(Channel& channel, Caller& caller, uint64_t label, const Payload& input,
               const Payload& output, int root) {
  const uint64_t fingerprint =
      hash_call(Collective::broadcast, label).add(root).add(input.hash_shapes());
  Call call(channel, caller, Collective::broadcast, input.bytes());
  const size_t bytes = input.bytes();
  caller.prepare_for_transfer(bytes);

  // A single chunk is sent in the verification step. With several, no output is written until all
  // ranks have committed.
  const bool is_single_chunk = bytes <= kChunkBytes;
  const size_t chunk_bytes = std::min(bytes, kChunkBytes);
  run_in_fastest_order(
      input, output, [&](const Payload& source, const Payload& destination, uint64_t metadata) {
        if (!is_single_chunk && !call.verify_agreement(fingerprint, metadata)) return false;
        if (bytes >= kDirectCopyMinBytes && source.arrays().size() == 1 &&
            try_direct_broadcast(call, source.arrays()[0], destination.arrays()[0], root))
          return true;
        size_t offset = 0;
        do {
          if (call.rank == root) {
            source.read(offset, chunk_bytes, call.get_broadcast_send_buffer(chunk_bytes));
            if (&source != &destination)
              destination.write(offset, chunk_bytes, call.get_broadcast_send_buffer(chunk_bytes));
          }
          if (!is_single_chunk)
            call.synchronize();
          else if (!call.verify_agreement(fingerprint, metadata))
            return false;
          if (call.rank != root)
            destination.write(offset, chunk_bytes,
                              call.get_broadcast_receive_buffer(root, chunk_bytes));
        } while ((offset += chunk_bytes) < bytes);
        return true;
      });
}

}  // namespace nbdist
