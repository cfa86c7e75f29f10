#include "python_calls.hpp"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "collectives.hpp"
#include "operand.hpp"
#include "reducers.hpp"

namespace nb = nanobind;

namespace nbdist::python {
namespace {

// Added to the fingerprint, so that a guarded transfer matches only another guarded transfer.
constexpr uint64_t kGuardedTransferTag = 0xe5c027;

std::vector<unsigned long> stale_thread_ids;  // guarded by the GIL

// A calling Python thread. It releases the GIL only when the call blocks or is large.
class PythonCaller final : public Caller {
 public:
  PythonCaller() { check_thread_allowed(); }
  ~PythonCaller() { acquire_gil(); }

  void prepare_to_block() override {
    if (!thread_state_) thread_state_ = PyEval_SaveThread();
  }

  void check_interrupt() override {
    acquire_gil();
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    prepare_to_block();
  }

  uint64_t get_native_thread_id() const override { return PyThread_get_thread_native_id(); }

  void acquire_gil() {
    if (thread_state_) PyEval_RestoreThread(std::exchange(thread_state_, nullptr));
  }

 private:
  PyThreadState* thread_state_ = nullptr;
};

// The memory of `out`, if it can receive a result of the dtype of `input`, a single array.
std::optional<std::span<std::byte>> get_output_memory(handle out, const Operand& input) {
  if (out.is_none() || input.is_sequence()) return std::nullopt;
  const Operand output(out, true);
  if (!output || output.is_sequence()) return std::nullopt;
  const Array &source = input.payload().arrays()[0], &target = output.payload().arrays()[0];
  if (!target.contiguous || target.dtype != source.dtype || target.may_share_memory(source))
    return std::nullopt;
  return std::span(target.data, target.bytes);
}

// Provides the result of a collective: `out` if that fits, otherwise new arrays.
class NumpyAllocator final : public Allocator {
 public:
  NumpyAllocator(const Operand& input, handle out)
      : input_(input), out_(out), out_memory_(get_output_memory(out, input)), result_(input) {}

  Caller& caller() { return caller_; }

  std::byte* allocate(size_t index, size_t row_count) override {
    if (out_memory_ && out_memory_->size() == row_count * input_.payload().arrays()[0].row_bytes())
      return out_memory_->data();
    out_memory_.reset();
    caller_.acquire_gil();
    return result_.allocate_array(index, row_count);
  }

  object finish() {
    caller_.acquire_gil();
    return out_memory_ ? nb::borrow(out_) : result_.finish();
  }

 private:
  const Operand& input_;
  const handle out_;
  std::optional<std::span<std::byte>> out_memory_;
  Operand::ResultBuilder result_;
  PythonCaller caller_;  // declared last: it reacquires the GIL before `result_` is destroyed
};

Fingerprint hash_label(string_view label, bool is_sequence = false) {
  Fingerprint hash;
  for (unsigned char character : label) hash.add(character);
  return hash.add(is_sequence);
}

// Returns the operator called `name`, if it supports every dtype in `operand`.
std::optional<Op> parse_op(handle name, const Operand& operand) {
  constexpr string_view names[] = {"sum", "mean", "min", "max", "prod"};
  string_view text;
  if (!operand || !nb::try_cast(name, text)) return std::nullopt;
  const auto found = std::ranges::find(names, text);
  if (found == std::end(names)) return std::nullopt;
  for (const Array& array : operand.payload().arrays())
    if (!find_reducer(array.dtype, Op(found - names))) return std::nullopt;
  return Op(found - names);
}

bool has_rows(const Operand& operand) {
  return operand && std::ranges::none_of(operand.payload().arrays(),
                                         [](const Array& array) { return array.shape.empty(); });
}

// Returns the row count for each rank, if `splits` sums to the row count of every array. None gives
// an empty vector, which means an even split.
std::optional<std::vector<size_t>> parse_splits(handle splits, const Operand& operand,
                                                int rank_count) {
  std::vector<size_t> row_counts;
  if (!has_rows(operand)) return std::nullopt;
  if (splits.is_none()) return row_counts;
  if (!nb::try_cast(splits, row_counts, false) || std::ssize(row_counts) != rank_count)
    return std::nullopt;
  for (const Array& array : operand.payload().arrays())
    if (std::ranges::max(row_counts) > array.row_count() ||
        std::reduce(row_counts.begin(), row_counts.end()) != array.row_count())
      return std::nullopt;
  return row_counts;
}

// Aborts the channel if allocation fails, so that peers do not match this call with our next one.
template <class Allocate>
object allocate_or_abort(Channel& channel, Allocate allocate_result) {
  try {
    return allocate_result();
  } catch (const nb::python_error&) {
    channel.abort();
    throw;
  }
}

// Runs `collective(caller, label, input, output)`, where `output` is `input` or new arrays.
template <class Run>
object run_elementwise(Channel& channel, handle x, const Operand& input, bool inplace,
                       bool writes_input, string_view label, Run collective) {
  const auto run_into = [&](const Operand& output) {
    PythonCaller caller;
    collective(caller, hash_label(label, input.is_sequence()), input.payload(), output.payload());
  };
  if (inplace && !(writes_input && input.payload().may_overlap())) {
    run_into(input);
    return nb::borrow(x);
  }
  object result = allocate_or_abort(channel, [&] { return input.allocate_like(); });
  const Operand output(result, true);
  run_into(output);
  if (!inplace) return result;
  // `x` overlaps itself (tied weights, for example), and shared elements must not be reduced twice,
  // so the result is computed out of place and copied back.
  std::vector<std::byte> chunk(kChunkBytes);
  for (size_t offset = 0; offset < input.payload().bytes(); offset += chunk.size()) {
    output.payload().read(offset, chunk.size(), chunk.data());
    input.payload().write(offset, chunk.size(), chunk.data());
  }
  return nb::borrow(x);
}

}  // namespace

void set_stale_threads(std::vector<unsigned long> native_ids) {
  stale_thread_ids = std::move(native_ids);
}

void check_thread_allowed() {
  if (!stale_thread_ids.empty() &&
      std::ranges::count(stale_thread_ids, PyThread_get_thread_native_id()))
    throw Fault(FaultKind::stale_thread);
}

bool run_guarded_transfer(Channel& channel, string_view name, size_t bytes, string_view label,
                          uint64_t metadata, handle transfer) {
  const auto collective = Collective(std::ranges::find(kCollectiveNames, name) - kCollectiveNames);
  PythonCaller caller;
  Call call(channel, caller, collective, bytes);
  if (!call.verify_agreement(hash_call(collective, hash_label(label)).add(kGuardedTransferTag),
                             metadata))
    return false;
  caller.acquire_gil();
  const auto synchronize = [&] {
    try {
      call.synchronize();
    } catch (...) {
      caller.acquire_gil();
      throw;
    }
    caller.acquire_gil();
  };
  try {
    transfer(TransferGuard{synchronize, [&] { call.check_peers(); }});
  } catch (...) {
    call.abort();
    throw;
  }
  return true;
}

void reduce_arrays(handle sources, handle target, handle op) {
  const Operand inputs(sources, false), output(target, true);
  const auto parsed_op = parse_op(op, output);
  if (!inputs || !parsed_op || output.is_sequence())
    throw nb::type_error(
        "reduce_arrays requires arrays as sources, one writable array as target, "
        "and an op that supports its dtype");
  const Array& result = output.payload().arrays()[0];
  std::vector<const std::byte*> addresses;
  for (const Array& array : inputs.payload().arrays()) {
    if (!array.contiguous || !result.contiguous || array.bytes != result.bytes)
      throw nb::value_error("sources and target must be C-contiguous and have equal nbytes");
    addresses.push_back(array.data);
  }
  PythonCaller caller;
  caller.prepare_for_transfer(result.bytes);
  find_reducer(result.dtype, *parsed_op)(addresses, {&result.data, 1}, result.bytes);
}

bool barrier(Channel& channel, string_view label, std::optional<double> timeout) {
  PythonCaller caller;
  if (timeout) caller.deadline = Clock::now() + std::chrono::nanoseconds(int64_t(*timeout * 1e9));
  nbdist::barrier(channel, caller, hash_label(label));
  return true;
}

object broadcast(Channel& channel, handle x, handle root, handle inplace, string_view label) {
  int index;
  if (!nb::try_cast(root, index, false) || (index = channel.find_member_index(index)) < 0)
    return nb::none();
  const bool writes_input = inplace.is(Py_True) && index != channel.rank();
  const Operand input(x, writes_input);
  if (!input || !PyBool_Check(inplace.ptr())) return nb::none();
  return run_elementwise(
      channel, x, input, inplace.is(Py_True), writes_input, label,
      [&](auto&&... arguments) { nbdist::broadcast(channel, arguments..., index); });
}

object allreduce(Channel& channel, handle x, handle op, handle inplace, string_view label) {
  const Operand input(x, inplace.is(Py_True));
  const auto parsed_op = parse_op(op, input);
  if (!parsed_op || !PyBool_Check(inplace.ptr())) return nb::none();
  return run_elementwise(
      channel, x, input, inplace.is(Py_True), true, label,
      [&](auto&&... arguments) { nbdist::allreduce(channel, arguments..., *parsed_op); });
}

object reduce_scatter(Channel& channel, handle x, handle op, string_view label, handle out) {
  const Operand input(x, false);
  const auto parsed_op = parse_op(op, input);
  if (!parsed_op || !has_rows(input)) return nb::none();
  object result = allocate_or_abort(channel, [&] {
    if (const auto out_memory = get_output_memory(out, input)) {
      const Array& array = input.payload().arrays()[0];
      const size_t row_count =
          RowPartition(array.row_count(), channel.rank(), channel.size()).row_count;
      if (out_memory->size() == row_count * array.row_bytes()) return nb::borrow(out);
    }
    Operand::ResultBuilder partitions(input);
    for (size_t index = 0; const Array& array : input.payload().arrays())
      partitions.allocate_array(
          index++, RowPartition(array.row_count(), channel.rank(), channel.size()).row_count);
    return partitions.finish();
  });
  const Operand output(result, true);
  PythonCaller caller;
  nbdist::reduce_scatter(channel, caller, hash_label(label, input.is_sequence()), input.payload(),
                         output.payload(), *parsed_op);
  caller.acquire_gil();
  return result;
}

object allgather(Channel& channel, handle x, string_view label, handle out) {
  const Operand input(x, false);
  if (!input) return nb::none();
  NumpyAllocator output(input, out);
  nbdist::allgather(channel, output.caller(), hash_label(label, input.is_sequence()),
                    input.payload(), output);
  return output.finish();
}

object alltoall(Channel& channel, handle x, handle splits, string_view label, handle out) {
  const Operand input(x, false);
  const auto row_counts = parse_splits(splits, input, channel.size());
  if (!row_counts) return nb::none();
  NumpyAllocator output(input, out);
  nbdist::alltoall(channel, output.caller(), hash_label(label, input.is_sequence()),
                   input.payload(), output, *row_counts);
  return output.finish();
}

}  // namespace nbdist::python
