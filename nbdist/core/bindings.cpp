// The Python bindings of the core. _native.pyi documents them.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "operand.hpp"
#include "python_calls.hpp"
#include "quantiser.hpp"
#include "result_pool.hpp"
#include "tensors.hpp"

namespace nb = nanobind;
using namespace nbdist;

namespace {

void construct_state_table(RankStateTable* state_table, int fd, int rank, int rank_count,
                           bool is_oversubscribed) {
  // The lock marks this rank as alive. The OS releases it on any kind of exit, and unlike a process
  // id it is never reused.
  lock_byte(fd, rank);
  new (state_table) RankStateTable(map_file(fd, 0, RankStateTable::get_required_bytes(rank_count)),
                                   rank, rank_count, is_oversubscribed,
                                   [fd](int peer) { return is_locked_by_other_process(fd, peer); });
}

void construct_channel(Channel* channel, int fd, size_t offset, RankStateTable& state_table,
                       std::vector<int> members, int rank) {
  new (channel) Channel(map_file(fd, offset, Channel::get_required_bytes(members.size())),
                        state_table, members, rank);
}

auto add_arena(Channel& channel, int fd, size_t stride) {
  using Owner = std::shared_ptr<Arena>;
  auto* arena = new Owner(channel.add_arena(map_file(fd, 0, stride * channel.size()), stride));
  nb::capsule owner(arena, [](void* pointer) noexcept { delete static_cast<Owner*>(pointer); });
  return nb::ndarray<nb::numpy, uint8_t>((*arena)->get_partition(channel.rank()), {stride}, owner);
}

std::pair<uint64_t, size_t> locate_in_arena(Channel& channel, uintptr_t address) {
  const auto* byte = reinterpret_cast<const std::byte*>(address);
  const auto arena = channel.find_arena(byte);
  if (!arena) return {};
  return {Fingerprint().add(arena->id).add(byte - arena->get_partition(channel.rank())),
          arena->stride};
}

template <class T>
using FlatArray = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <class T>
std::span<T> as_span(const FlatArray<T>& array) {
  return {array.data(), array.size()};
}

void check_code_count(size_t code_count, size_t value_count) {
  if (code_count != value_count + kRangeBytes)
    throw nb::value_error("codes.size must equal values.size + RANGE_BYTES");
}

double to_seconds(Clock::duration duration) {
  return std::chrono::duration<double>(duration).count();
}

nb::list get_spans(RankStateTable& state_table) {
  nb::list spans;
  for (const Span& span : state_table.timeline().get_spans())
    spans.append(nb::make_tuple(to_seconds(span.begin.time_since_epoch()), span.duration.count(),
                                span.wait_time.count(), kCollectiveNames[int(span.collective)],
                                span.bytes, span.channel_id, span.group_size));
  return spans;
}

void translate_fault(const std::exception_ptr& exception, void* python_type) {
  try {
    std::rethrow_exception(exception);
  } catch (const Fault& fault) {
    PyErr_SetObject(static_cast<PyObject*>(python_type),
                    nb::make_tuple(fault.kind, fault.ranks).ptr());
  }
}

}  // namespace

NB_MODULE(_native, module) {
  // The world group lives until the process exits.
  nb::set_leak_warnings(false);
  import_numpy();
  module.attr("BFLOAT16") = get_bfloat16();

  nb::enum_<RankState>(module, "RankState")
      .value("RUNNING", RankState::running)
      .value("FINISHED", RankState::finished)
      .value("FAILED", RankState::failed)
      .value("INTERRUPTED", RankState::interrupted)
      .value("DEADLOCKED", RankState::deadlocked)
      .value("DEAD", RankState::dead);

  nb::enum_<FaultKind>(module, "FaultKind")
      .value("MISMATCH", FaultKind::mismatch)
      .value("PEER_EXITED", FaultKind::peer_exited)
      .value("TIMEOUT", FaultKind::timeout)
      .value("PARTIAL_TRANSFER", FaultKind::partial_transfer)
      .value("CLOSED", FaultKind::closed)
      .value("BUSY", FaultKind::busy)
      .value("STALE_THREAD", FaultKind::stale_thread)
      .value("FORKED", FaultKind::forked);

  PyObject* fault_type = PyErr_NewException("nbdist.core.Fault", nullptr, nullptr);
  module.attr("Fault") = nb::handle(fault_type);
  nb::register_exception_translator(translate_fault, fault_type);

  module.def("set_stale_threads", python::set_stale_threads);
  module.def("check_thread_allowed", python::check_thread_allowed);
  module.def("set_socket_linger", set_socket_linger);
  module.attr("RANGE_BYTES") = kRangeBytes;
  module.def(
      "quantise",
      [](const FlatArray<const float>& values, const FlatArray<uint8_t>& codes) {
        check_code_count(codes.size(), values.size());
        const nb::gil_scoped_release gil_release;
        quantise(as_span(values), as_span(codes));
      },
      nb::arg(), nb::arg().noconvert());
  module.def(
      "dequantise",
      [](const FlatArray<const uint8_t>& codes, const FlatArray<float>& values, float weight,
         bool accumulate) {
        check_code_count(codes.size(), values.size());
        const nb::gil_scoped_release gil_release;
        dequantise(as_span(codes), as_span(values), weight, accumulate);
      },
      nb::arg(), nb::arg().noconvert(), nb::arg(), nb::arg());
  module.def("reduce_arrays", python::reduce_arrays);
  module.def("view_tensors", python::view_tensors);
  module.def("hash_dense_layouts", python::hash_dense_layouts);
  module.def("create_memory_file", create_memory_file);

  nb::class_<RankStateTable>(module, "RankStateTable")
      .def("__init__", construct_state_table)
      .def_static("get_required_bytes", RankStateTable::get_required_bytes)
      .def_prop_ro("job_id", &RankStateTable::job_id)
      .def_prop_ro("wait_seconds",
                   [](RankStateTable& state_table) {
                     return to_seconds(state_table.timeline().wait_time());
                   })
      .def("add_wait_time",
           [](RankStateTable& state_table, double seconds) {
             state_table.timeline().add_wait_time(std::chrono::nanoseconds(int64_t(seconds * 1e9)));
           })
      .def("get_spans", get_spans)
      .def("begin_job", &RankStateTable::begin_job)
      .def("end_job",
           [](RankStateTable& state_table, RankState state) {
             state_table.end_job(state);
             clear_result_pool();
           })
      .def("get_state", &RankStateTable::get_state);

  nb::class_<python::TransferGuard>(module, "TransferGuard")
      .def("synchronize", [](python::TransferGuard& guard) { guard.synchronize(); })
      .def("check_peers", [](python::TransferGuard& guard) { guard.check_peers(); });

  const auto nullable_arg = [] { return nb::arg().none(); };
  nb::class_<Channel>(module, "Channel")
      .def("__init__", construct_channel, nb::keep_alive<1, 4>())
      .def_static("get_required_bytes", Channel::get_required_bytes)
      .def_prop_ro("channel_id", &Channel::channel_id)
      .def_prop_ro("call_count", &Channel::call_count)
      .def_prop_ro("blocked_step", &Channel::blocked_step)
      .def_prop_ro("blocked_thread_id", &Channel::blocked_thread_id)
      .def("get_absent_ranks", &Channel::get_absent_ranks)
      .def_prop_ro("peers_are_waiting", &Channel::peers_are_waiting)
      .def("abort", &Channel::abort)
      .def("locate_in_arena", locate_in_arena)
      .def("add_arena", add_arena)
      .def("run_guarded_transfer", python::run_guarded_transfer)
      .def("barrier", python::barrier, nb::arg(), nullable_arg())
      .def("broadcast", python::broadcast, nullable_arg(), nullable_arg(), nullable_arg(),
           nb::arg())
      .def("allreduce", python::allreduce, nullable_arg(), nullable_arg(), nullable_arg(),
           nb::arg())
      .def("reduce_scatter", python::reduce_scatter, nullable_arg(), nullable_arg(), nb::arg(),
           nullable_arg() = nb::none())
      .def("allgather", python::allgather, nullable_arg(), nb::arg(), nullable_arg() = nb::none())
      .def("alltoall", python::alltoall, nullable_arg(), nullable_arg(), nb::arg(),
           nullable_arg() = nb::none());
}
