// Stress test of the core's protocol, with one thread per rank so that sanitizers can check it. All
// ranks make the same seeded sequence of calls, and each injects random delays and faults.
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>

#include "collectives.hpp"

using namespace nbdist;

namespace {

constexpr int kJobCount = 150, kCallsPerJob = 8;
constexpr size_t kMaxLength = 150'000;
using Values = std::vector<uint32_t>;

std::atomic<long> completed_count, mismatched_count, aborted_count;

void assert_true(bool condition, const char* description) {
  if (condition) return;
  std::fprintf(stderr, "assertion failed: %s\n", description);
  std::abort();
}

SharedMemory allocate_zeroed(size_t bytes) {
  void* memory = std::aligned_alloc(kCacheLinePairBytes, round_up(bytes, kCacheLinePairBytes));
  return {static_cast<std::byte*>(std::memset(memory, 0, bytes)), std::free};
}

// The equivalent of KeyboardInterrupt.
struct Interrupt {};

// A caller that injects random delays and interrupts.
struct RandomizedCaller final : Caller {
  explicit RandomizedCaller(unsigned seed) : random(seed) {}
  bool sample_one_in(int n) { return random() % n == 0; }
  void prepare_to_block() override {
    if (sample_one_in(8)) std::this_thread::sleep_for(std::chrono::microseconds(random() % 900));
  }
  void check_interrupt() override {
    if (is_interruptible && sample_one_in(2)) throw Interrupt();
  }
  uint64_t get_native_thread_id() const override { return 1; }

  std::mt19937 random;
  bool is_interruptible = false;
};

// A payload of one 1-d uint32 array.
struct FlatPayload {
  FlatPayload(uint32_t* values, size_t length)
      : shape(length),
        array{reinterpret_cast<std::byte*>(values),
              4 * length,
              {DType::Kind::unsigned_integer, 4},
              true,
              {&shape, 1},
              {}} {}
  ssize_t shape;
  Array array;
  Payload payload{{&array, 1}};
};

// Allocates a collective's output in a vector.
struct VectorAllocator final : Allocator {
  std::byte* allocate(size_t, size_t row_count) override {
    values.resize(row_count);
    return reinterpret_cast<std::byte*>(values.data());
  }
  Values values;
};

// The state of one rank's thread.
struct SimulatedRank {
  Channel& channel;
  RandomizedCaller& caller;
  uint32_t* arena_data;
  const int rank = channel.rank(), size = channel.size();

  // Makes one random call, and compares its result with the expected values.
  void run_random_call(std::mt19937& shared_random, uint64_t label) {
    const uint32_t salt = shared_random(), kind = shared_random() % 7,
                   root = shared_random() % size;
    const size_t max_lengths[] = {12, 3000, kMaxLength},
                 length = shared_random() % max_lengths[shared_random() % 3];
    const auto get_input_value = [&](int peer, size_t i) {
      return uint32_t(salt * (peer + 1) + i);
    };
    const auto get_expected_sum = [&](size_t i) {
      return uint32_t(salt * (size * (size + 1) / 2) + size * i);
    };

    Values private_data(length), expected;
    uint32_t* data = kind == 0 && !caller.sample_one_in(10) ? arena_data : private_data.data();
    for (size_t i = 0; i < length; ++i) data[i] = get_input_value(rank, i);
    const FlatPayload x(data, length);
    const RowPartition partition(length, rank, size);
    VectorAllocator result;
    try {
      if (kind <= 1) {
        allreduce(channel, caller, label, x.payload, x.payload, Op::sum);
        for (size_t i = 0; i < length; ++i)
          assert_true(data[i] == get_expected_sum(i), "allreduce result is wrong");
      } else if (kind == 2) {
        broadcast(channel, caller, label, x.payload, x.payload, root);
        for (size_t i = 0; i < length; ++i)
          assert_true(data[i] == get_input_value(root, i), "broadcast result is wrong");
      } else if (kind == 3) {
        result.allocate(0, partition.row_count);
        reduce_scatter(channel, caller, label, x.payload,
                       FlatPayload(result.values.data(), partition.row_count).payload, Op::sum);
        for (size_t i = 0; i < partition.row_count; ++i)
          expected.push_back(get_expected_sum(partition.first_row + i));
      } else if (kind == 4) {
        allgather(channel, caller, label, FlatPayload(data, length / (rank + 1)).payload, result);
        for (int peer = 0; peer < size; ++peer)
          for (size_t i = 0; i < length / (peer + 1); ++i)
            expected.push_back(get_input_value(peer, i));
      } else if (kind == 5) {
        alltoall(channel, caller, label, x.payload, result, {});
        for (int peer = 0; peer < size; ++peer)
          for (size_t i = 0; i < partition.row_count; ++i)
            expected.push_back(get_input_value(peer, partition.first_row + i));
      } else {
        barrier(channel, caller, label);
      }
    } catch (...) {
      for (size_t i = 0; i < length; ++i)
        assert_true(data[i] == get_input_value(rank, i), "a failed call modified its input");
      throw;
    }
    assert_true(result.values == expected, "reduce_scatter, allgather or alltoall result is wrong");
  }

  RankState run_job(unsigned seed) {
    std::mt19937 shared_random(seed);
    caller.is_interruptible = caller.sample_one_in(4 * size);
    for (int call_index = 0; call_index < kCallsPerJob; ++call_index) {
      caller.prepare_to_block();
      if (caller.sample_one_in(30 * size))
        return caller.sample_one_in(2) ? RankState::failed : RankState::finished;
      const bool inject_mismatch = size > 1 && shared_random() % 12 == 0;
      try {
        run_random_call(shared_random, inject_mismatch && rank == 0);
        assert_true(!inject_mismatch, "a mismatch was not detected");
        ++completed_count;
      } catch (const Fault& fault) {
        if (fault.kind == FaultKind::peer_exited) return ++aborted_count, RankState::failed;
        assert_true(inject_mismatch && fault.kind == FaultKind::mismatch, "unexpected fault kind");
        ++mismatched_count;
      } catch (Interrupt) {
        return ++aborted_count, RankState::interrupted;
      }
    }
    return RankState::finished;
  }
};

void run_world(int size, unsigned seed) {
  const size_t stride = round_up(4 * kMaxLength, kCacheLinePairBytes);
  const auto table_memory = allocate_zeroed(RankStateTable::get_required_bytes(size)),
             channel_memory = allocate_zeroed(Channel::get_required_bytes(size));
  const auto arena_memory = allocate_zeroed(stride * size);
  std::vector<int> members;
  for (int rank = 0; rank < size; ++rank) members.push_back(rank);
  std::vector<std::thread> threads;
  for (int rank : members)
    threads.emplace_back([&, rank] {
      RankStateTable state_table(table_memory, rank, size, rank % 2, [](int) { return true; });
      Channel channel(channel_memory, state_table, members, rank);
      const auto arena = channel.add_arena(arena_memory, stride);
      RandomizedCaller caller(seed + rank);
      SimulatedRank simulated_rank{channel, caller,
                                   reinterpret_cast<uint32_t*>(arena->get_partition(rank))};
      // There is no barrier between jobs, which is a stricter test than a notebook.
      for (int job_id = 2; job_id < kJobCount; ++job_id) {
        state_table.begin_job(job_id);
        state_table.end_job(simulated_rank.run_job(seed * kJobCount + job_id));
      }
    });
  for (auto& thread : threads) thread.join();
}

}  // namespace

int main(int argc, char** argv) {
  const unsigned seed = argc > 1 ? std::atoi(argv[1]) : 0;
  for (int size = 1; size <= 5; ++size) run_world(size, 10 * seed + size);
  std::printf("%ld calls completed, %ld mismatched, %ld aborted\n", completed_count.load(),
              mismatched_count.load(), aborted_count.load());
  assert_true(completed_count > 0 && mismatched_count > 0 && aborted_count > 0,
              "expected at least one completed, one mismatched and one aborted call");
}
