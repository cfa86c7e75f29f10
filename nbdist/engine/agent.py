"""Handles the supervisor's messages on a rank, and runs its jobs.

`supervisor.stacks` and `engine.snapshot` cut a job's stack at this module, which they know by name.
"""

import asyncio
import functools
import os
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from io import FileIO
from pathlib import Path
from typing import Any

import psutil

from nbdist.collectives import stop_points
from nbdist.collectives.executor import discard_async_calls, wait_for_async_calls
from nbdist.collectives.replicas import collect_statuses, synchronize_replicas
from nbdist.collectives.shard_usage import pop_shard_usage
from nbdist.collectives.world import get_world, local_rank
from nbdist.compat.checkpoint_writers import wait_for_async_saves
from nbdist.compat.ipyparallel_engine import register_buffer_handler, replace_sigint_hooks
from nbdist.compat.ipython import patch_post_mortem
from nbdist.compat.ipython_rank_shell import call_before_display, intercept_tracebacks
from nbdist.compat.mpi4py import explain_null_comm
from nbdist.core import RankState, RankStateTable
from nbdist.errors import Failure
from nbdist.protocol import RankInfo
from nbdist.protocol import jobs as messages
from nbdist.protocol.encoding import decode_message
from nbdist.protocol.kernel_state import ModuleCopy
from nbdist.protocol.pruning import PruningVerdict
from nbdist.serialization import Endpoint, SerializedPayload
from nbdist.serialization.assignments import AssignmentRecorder
from nbdist.serialization.bindings import BindingRecorder
from nbdist.serialization.references import forget_frozen_instances
from nbdist.serialization.transfers import serialize_result
from nbdist.serialization.worker_failures import explain_worker_exits
from nbdist.system import background_write, partial_jobs
from nbdist.system.gpus import get_rank_device
from nbdist.system.interrupts import InterruptGuard
lazy from nbdist.collectives.own_world import enter_own_world

from .channel import send_message
from .debugger import PromptClient
from .interrupts import InterruptHandler
from .kernel_follower import KernelFollower
from .library_scopes import register_library_scopes
from .output_capture import OutputCapture
from .postmortem import retained_failure
from .process_state import initial_environment
from .pruning import PruningClient
from .reporter import Reporter
from .snapshot import mark_stale_threads, take_snapshot
from .stop_coordinator import StopCoordinator
from .torch_groups import GroupFactory, GroupMonitor
from .tracebacks import describe_failure, filter_user_frames
from .user_modules import UserModules
lazy from .profiler import record_profile


class Agent:
    """The supervisor's counterpart on one rank.

    Args:
        kernel: The engine's IPython kernel.
        outputs: The result of `output.open_outputs`.
        endpoint: Where the rank serves payloads that are too large for a message.
        stop_engine: Makes the rank exit.
    """

    def __init__(
        self,
        kernel: Any,
        outputs: Mapping[str, FileIO],
        endpoint: Endpoint,
        stop_engine: Callable[[], None],
    ) -> None:
        self._kernel = kernel
        self._endpoint = endpoint
        self._pid = os.getpid()
        self._host = get_world().host
        """The cluster's, even in a job that has its own world."""
        self._error: BaseException | None = None
        """The exception that is ending the current job."""
        self._open_payloads = ExitStack()
        self._output = OutputCapture(outputs, self._send_message)
        self._reporter = Reporter(self._send_message, self._output)
        self._modules = UserModules(kernel.shell.user_ns, self._report_module_copies)
        self._follower = KernelFollower(self._modules)
        initial_environment.update(os.environ)
        self._torch_groups = GroupMonitor(self._host)
        self._prompts = PromptClient(self._send_after_output)
        self._interrupts = InterruptHandler(self._leave_interrupted_job)
        self._stop_coordinator = StopCoordinator(self._interrupts)
        self._pruning = PruningClient(
            self._send_message, self._interrupt_job, self._stop_coordinator
        )
        self._interrupts.create_error = self._pruning.create_interrupt
        self._handlers: dict[type, Callable[[Any], object]] = {
            messages.InfoRequest: lambda _: self._send_message(messages.InfoReply(_get_info())),
            messages.JobRequest: self._run_job,
            messages.JobResult: self._fail_undecodable_job,
            messages.QueryRequest: self._answer_query,
            messages.ReleaseRequest: lambda _: self._open_payloads.close(),
            messages.ExitRequest: lambda _: stop_engine(),
            messages.InterruptRequest: self._interrupt_job,
            messages.BusyQueryRequest: self._answer_query,
            messages.SnapshotRequest: self._send_snapshot,
            messages.PromptReply: self._prompts.deliver_reply,
            PruningVerdict: self._pruning.deliver_verdict,
            messages.DeliveryAck: self._reporter.handle_ack,
            messages.DeadlockNotice: self._abort_deadlocked_job,
            messages.DeadRanksNotice: lambda notice: self._host.mark_ranks_dead(notice.ranks),
        }
        self._state_table.end_job(RankState.FINISHED)

    @property
    def _state_table(self) -> RankStateTable:
        return get_world().host.state_table

    def register_handlers(self) -> None:
        """Connects this agent to the kernel's messages, signals, errors and displays."""
        kernel = self._kernel
        register_buffer_handler(kernel, messages.JUPYTER_MESSAGE_TYPE, self._dispatch_message)
        replace_sigint_hooks(kernel, self._interrupts.install_sigint_handler)
        stop_points.policy = self._stop_coordinator
        intercept_tracebacks(kernel.shell, self._record_current_exception, self._print_traceback)
        call_before_display(kernel.shell, self._output.send_new_output)  # to preserve their order
        kernel.shell.ast_transformers += [BindingRecorder(), AssignmentRecorder()]
        self._prompts.install_debugger(kernel.shell)
        patch_post_mortem(kernel.shell, retained_failure.open_debugger)
        GroupFactory(self._torch_groups).install_patches()
        register_library_scopes()

    def _dispatch_message(self, buffer: bytes) -> object:
        message = decode_message(buffer)
        return self._handlers[type(message)](message)

    def _send_message(self, message: messages.RankMessage) -> None:
        send_message(self._kernel, message)

    def _send_after_output(self, message: messages.RankMessage) -> None:
        self._output.send_new_output()
        self._send_message(message)

    def _send_snapshot(self, request: messages.SnapshotRequest) -> None:
        is_in_task = self._interrupts.job_id is not None
        snapshot = take_snapshot()._replace(is_ending=self._error is not None or not is_in_task)
        if not is_in_task:  # the setup of a job's own world waits for ranks of the cluster's
            snapshot = snapshot._replace(waits=(), blocked=False)
        self._send_message(messages.Reply(request.request_id, snapshot))
        self._modules.record_imports()  # so that a long job names a different copy early

    def _report_module_copies(self, copies: list[ModuleCopy]) -> None:
        if copies and not isinstance(self._endpoint, Path):  # a local rank has the kernel's files
            self._send_message(messages.ModuleReport(copies))

    def _answer_query(self, request: messages.QueryRequest | messages.BusyQueryRequest) -> None:
        value = request.query(self._kernel, *request.arguments)
        self._send_message(messages.Reply(request.request_id, value))

    def _interrupt_job(self, request: messages.InterruptRequest) -> None:
        self._torch_groups.record_interrupt(request.job_id)
        self._stop_coordinator.request_stop(request)

    def _leave_interrupted_job(self) -> None:
        """If a cell caught the interrupt, its later collectives could match the wrong calls."""
        with InterruptGuard(redeliver=False):
            wait_for_async_saves()
        self._state_table.end_job(RankState.INTERRUPTED)

    def _abort_deadlocked_job(self, notice: messages.DeadlockNotice) -> None:
        if self._state_table.job_id == notice.job_id:
            self._state_table.end_job(RankState.DEADLOCKED)

    def _fail_undecodable_job(self, result: messages.JobResult) -> None:
        self._host.begin_job(result.job_id, [])
        self._state_table.end_job(RankState.FAILED)
        self._send_message(result)

    async def _run_job(self, request: messages.JobRequest) -> None:
        """Always sends a result, since the supervisor waits for one."""
        result, own_world = messages.JobResult(request.job_id), ExitStack()
        with self._fail_on_error(result):
            mark_stale_threads()  # first, or such a thread could make a call in this job
        self._host.begin_job(request.job_id, request.excluded_ranks)
        with self._fail_on_error(result):
            self._prepare_job(request, own_world)
            profiler = record_profile(result) if request.profile else nullcontext()
            with profiler, self._prompts.enter_job(request.job_id):
                result.payload, result.failure = await self._run_task(request)
            self._modules.record_imports()
        with self._fail_on_error(result):  # also after a failure, which a restart may follow
            background_write.finish_write()
        result.shard_usage = pop_shard_usage()
        if not request.own_world_ranks:
            with self._fail_on_error(result):  # after a failure, reading a GPU's memory may block
                result.replica_statuses = collect_statuses(with_checksums=not result.failure)
        with self._fail_on_error(result):
            self._output.end_job()
        with self._fail_on_error(result), own_world:
            result.final_report = self._reporter.end_job()
            if request.runs_user_code:  # variables must remain pullable
                self._reporter.raise_if_failed()
        with self._fail_on_error(result):
            self._send_message(result)
            return
        self._send_message(messages.JobResult(request.job_id, failure=result.failure))

    @contextmanager
    def _fail_on_error(self, result: messages.JobResult) -> Iterator[None]:
        """Makes an error in nbdist's code the failure of `result`, unless that already has one."""
        try:
            yield
        except BaseException as error:
            self._state_table.end_job(RankState.FAILED)
            result.failure = result.failure or describe_failure(error, self._kernel.shell)

    def _prepare_job(self, request: messages.JobRequest, own_world: ExitStack) -> None:
        self._follower.set_state(request.kernel_state)
        self._open_payloads.close()
        if request.own_world_ranks:
            partial_jobs.begin_job(())
            own_world.enter_context(enter_own_world(request.own_world_ranks))
        else:
            self._host.failed_job_count = request.failed_job_count
            self._torch_groups.begin_job()
            forget_frozen_instances()
            partial_jobs.begin_job(request.excluded_ranks)
        self._stop_coordinator.begin_job(request)
        self._reporter.begin_job(request)
        self._pruning.begin_job(request)

    async def _run_task(
        self, request: messages.JobRequest
    ) -> tuple[SerializedPayload | None, Failure | None]:
        payload = None
        try:
            try:
                self._interrupts.set_current_job(request.job_id)
                self._interrupts.raise_pending_interrupt()
                self._follower.apply_state(request.runs_user_code)
                synchronize_replicas(request.replicas_to_synchronize)
                value = request.task(self._kernel.shell, *request.arguments)
                if isinstance(value, asyncio.Future):
                    value = await self._interrupts.await_cancellable(value)
                if self._error is None:
                    wait_for_async_saves()
                    wait_for_async_calls()
                    self._torch_groups.wait_for_collectives()
                    payload = value and self._open_payloads.enter_context(
                        serialize_result(value, self._endpoint)
                    )
            finally:
                self._interrupts.set_current_job(None)
        except BaseException:
            self._interrupts.set_current_job(None)  # an interrupt may have hit the `finally`
            self._record_current_exception()
        self._pruning.end_job()
        error, self._error = self._error, None
        if os.getpid() != self._pid:  # a forked child has reached the end of the cell
            os._exit(_get_exit_status(error))
        self._torch_groups.end_job(has_failed=error is not None)
        self._state_table.end_job(RankState.FINISHED)
        discard_async_calls()
        explain_worker_exits(error)
        if error is None:
            return payload, None
        explain_null_comm(error)
        failure = describe_failure(error, self._kernel.shell)
        if request.runs_user_code:
            # A job's own world ends with it, and the next such job needs the frames' memory.
            frames = None if request.own_world_ranks else filter_user_frames(error.__traceback__)
            retained_failure.traceback = frames
            failure = replace(
                failure,
                is_debuggable=bool(retained_failure.traceback),
                may_differ_from_peers=self._stop_coordinator.may_differ_from_peers(request.job_id),
            )
        error.__traceback__ = None  # its frames may reference large tensors
        return None, failure

    def _print_traceback(self, error: BaseException) -> None:
        print(describe_failure(error, self._kernel.shell).traceback, file=sys.stderr)

    def _record_current_exception(self) -> None:
        """Releases the peers at once. Formatting the traceback is slow, and happens later."""
        if self._error is None and (error := sys.exc_info()[1]) is not None:
            error = self._torch_groups.translate_error(error)
            is_interrupt = (
                isinstance(error, asyncio.CancelledError)
                and self._state_table.get_state(get_world().rank) == RankState.INTERRUPTED
            )
            self._error = (
                KeyboardInterrupt().with_traceback(error.__traceback__) if is_interrupt else error
            )
            self._state_table.end_job(RankState.FAILED)


@functools.cache  # the handshake repeats its request, and a query of the GPUs is slow
def _get_info() -> RankInfo:
    from mpi4py import MPI

    vendor, version = MPI.get_vendor()
    device, gpu_uuid = get_rank_device(local_rank())
    host_count = len(get_world().host.ranks_by_host)
    return RankInfo(
        pid=os.getpid(),
        gpu=gpu_uuid,
        host=socket.gethostname(),
        boot_time=psutil.boot_time(),
        device=device,
        threads=os.environ["OMP_NUM_THREADS"],
        mpi=f"{vendor} {'.'.join(map(str, version))}",
        transport="shared memory" + f", and MPI between {host_count} hosts" * (host_count > 1),
    )


def _get_exit_status(error: BaseException | None) -> int:
    code = error.code if isinstance(error, SystemExit) else error
    return code if isinstance(code, int) else int(code is not None)
