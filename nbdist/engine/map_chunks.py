"""Runs a chunk of `Cluster.map`'s items on a rank, after `trials.load_code`."""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from traceback import TracebackException
from typing import Any

from nbdist.collectives.world import get_world
from nbdist.errors import Failure
from nbdist.protocol import maps
from nbdist.protocol.jobs import DisplayOutput
from nbdist.protocol.sweeps import CODE_KEY
from nbdist.serialization import SerializedPayload, pickling
from nbdist.serialization.rank_receivers import CallReceiver
from nbdist.serialization.views import dump_compactly
from nbdist.system.accelerator import get_current_device
from nbdist.tracking.context import context
from nbdist.tracking.registry import registry

from .channel import send_message
from .tasks import RESULT_KEY, Objects, receive_payload
from .tracebacks import describe_failure, filter_user_frames
from .trials.isolation import get_snapshot, isolate_state

_START_MARKER = maps.START_MARKER.encode()


def run_chunk(shell: Any, payload: SerializedPayload, request: maps.ChunkRequest) -> Objects:
    """The result is a `ChunkReport`. A world of several ranks gets only one item."""
    world = get_world()
    items = receive_payload(payload, world.ranks)[maps.ITEMS_KEY]
    run_item = partial(_run_isolated_item, shell, request.seed)
    if world.size > 1:  # an exception must end the job, which releases the peers
        [(index, arguments)] = items
        return {RESULT_KEY: maps.ChunkReport(1, {index: run_item(index, arguments)})}
    chunk = _Chunk(shell, items, request)
    if not request.is_stateless:
        return {RESULT_KEY: chunk.run_items(run_item)}
    with isolate_state(shell, None) as objects:
        function = objects[CODE_KEY]
        return {RESULT_KEY: chunk.run_items(lambda _, args: _encode_result(function(*args)))}


class _Chunk:
    """When the budget expires, a timer returns the items that wait behind a long one.

    Large data is checked only after the last item. If it has changed, all outcomes but the
    first are discarded, so that the client repeats those items, now with a check after each.
    """

    def __init__(self, shell: Any, items: list[maps.Item], request: maps.ChunkRequest) -> None:
        self._shell = shell
        self._request = request
        self._formats_traceback = request.formats_traceback
        self._started_count = len(items)
        self._items = iter(items)
        self._outcomes: list[tuple[int, maps.Outcome]] = []
        self._reported_count = 0
        self._snapshot = get_snapshot()
        self._deferred_count = len(self._snapshot.deferrable_records)
        """The number of records whose check is pending."""
        self._start_time = time.perf_counter()

    def run_items(self, run_item: Callable[[int, Any], maps.Outcome]) -> maps.ChunkReport:
        timer = threading.Timer(self._request.budget_seconds, self._send_report)
        timer.name = "nbdist chunk"
        try:
            with self._snapshot.defer_checks():
                try:
                    timer.start()
                    last_outcomes = self._run_until_full(run_item)
                finally:
                    timer.cancel()
                    if timer.is_alive():
                        timer.join()
        except KeyboardInterrupt:
            self._verify_outcomes()
            self._send_report()
            raise
        self._outcomes += last_outcomes
        self._verify_outcomes()
        return self._create_report()

    def _verify_outcomes(self) -> None:
        if len(self._snapshot.deferrable_records) < self._deferred_count:
            del self._outcomes[1:]
        self._deferred_count = 0

    def _run_until_full(
        self, run_item: Callable[[int, Any], maps.Outcome]
    ) -> list[tuple[int, maps.Outcome]]:
        """Returns an outcome that ends the chunk, since it may be too large for a message."""
        byte_count, may_log = 0, not self._request.is_stateless
        for index, arguments in self._items:
            os.write(1, _START_MARKER)
            try:
                outcome = run_item(index, arguments)
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                outcome = self._describe_failure(error)
            if type(outcome) is bytes:
                byte_count += len(outcome)
            if byte_count > maps.MAX_CHUNK_BYTES or (may_log and _has_used_run()):
                return [(index, outcome)]
            self._outcomes.append((index, outcome))
        return []

    def _describe_failure(self, error: BaseException) -> Failure:
        if self._formats_traceback:
            self._formats_traceback = False
            return describe_failure(error, self._shell)
        summary = TracebackException(type(error), error, filter_user_frames(error.__traceback__))
        return Failure(type(error).__name__, str(summary), "".join(summary.format()).rstrip())

    def _create_report(self) -> maps.ChunkReport:
        self._started_count -= len(list(self._items))  # atomic, so each starts here or not at all
        outcomes = [] if self._deferred_count else self._outcomes[self._reported_count :]
        self._reported_count += len(outcomes)
        item_rate = self._started_count / (time.perf_counter() - self._start_time)
        return maps.ChunkReport(self._started_count, dict(outcomes), item_rate)

    def _send_report(self) -> None:
        content = {"report": self._create_report()}
        send_message(self._shell.kernel, DisplayOutput(maps.CHUNK_REPORT_TYPE, content))


def _run_isolated_item(shell: Any, seed: int, index: int, arguments: Any) -> maps.Outcome:
    world = get_world()
    with isolate_state(shell, seed, seed_offset=index * world.size) as objects:
        receiver = CallReceiver(shell.user_ns)
        if type(arguments) is bytes:
            with receiver.enter_scope():
                arguments = pickling.loads(arguments, [], get_current_device)
        with receiver.enter_call(arguments):
            result = objects[CODE_KEY](*arguments)
        return _encode_result(result) if world.rank == 0 else None


def _encode_result(result: Any) -> maps.Outcome:
    if type(result) in maps.SCALAR_TYPES:
        return result  # type: ignore[no-any-return]
    try:
        return dump_compactly(result)
    except Exception as error:
        raise TypeError(f"the result cannot be pickled: {error}") from None


def _has_used_run() -> bool:
    """A job has one run, so an item that logs must be its chunk's last, to have its own."""
    run = context.default_run
    return bool(context.open_run) or not run or run.id in registry.runs
