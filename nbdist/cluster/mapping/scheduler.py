"""Runs a map: sizes each partition's next chunk, shows progress, and reports how it ended."""

import math
import operator
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from typing import Any

from nbdist.engine.map_chunks import run_chunk
from nbdist.engine.tasks import RESULT_KEY
from nbdist.engine.trials import load_code
from nbdist.errors import CellError, ClusterError, DisconnectedError
from nbdist.protocol.jobs import PROGRESS_BAR_TYPE
from nbdist.protocol.maps import ITEMS_KEY, ChunkRequest, Item
from nbdist.protocol.service import JobSpec
from nbdist.protocol.sweeps import CODE_KEY
from nbdist.serialization import serialize_objects
from nbdist.service.interface import ClusterService
from nbdist.service.loaded_code import release_loaded_code
from nbdist.service.partitions import Partition, PartitionPool
from nbdist.supervisor.failures import Interrupt

from .. import submission
from ..rank_pool import RankPool
from ..reservations import Holder, format_code_label
from .chunk import ChunkObserver
from .item_queue import ItemQueue
from .outcomes import MAX_SHOWN_FAILURES, OutcomeTable
from .statelessness import is_stateless

# A job costs milliseconds. A chunk's budget bounds how long its items wait behind a long one.
_MIN_CHUNK_SECONDS, _MAX_CHUNK_SECONDS = 0.01, 0.2
_STATELESS_ITEM_RATE = 500_000  # assumed at first, since a rank returns what exceeds the budget
_PROGRESS_DELAY_SECONDS = 0.5
_PROGRESS_BAR_ID = -1  # the ranks' own bars count from 0
_PROGRESS_BAR_WIDTH = 20


def run_map(
    rank_pool: RankPool,
    options: submission.JobOptions,
    function: Callable[..., Any],
    iterables: Sequence[Iterable[Any]],
    ranks_per_task: int,
) -> list[Any]:
    """Implements `Cluster.map`."""
    service = rank_pool.get_running_service()
    ranks = options.select_ranks(service.settings.size)
    if not callable(function) or not iterables:
        raise TypeError("map requires a function and an iterable, as in cluster.map(abs, [1, -2])")
    if not 1 <= operator.index(ranks_per_task) <= len(ranks):
        raise ValueError(f"ranks_per_task must be from 1 to {len(ranks)}, got {ranks_per_task}")
    if options.max_restarts or options.profile:
        raise ValueError("map does not support the options max_restarts and profile")
    scheduler = _MapScheduler(service, options, function, iterables, ranks, ranks_per_task)
    holder = Holder(lambda: f"map of {format_code_label(scheduler.get_source())}")
    with rank_pool.reserve_for_job(ranks, holder) as reservation:
        reservation.interrupts = scheduler.context.interrupts
        return scheduler.run_items()


class _MapScheduler:
    def __init__(
        self,
        service: ClusterService,
        options: submission.JobOptions,
        function: Callable[..., Any],
        iterables: Sequence[Iterable[Any]],
        ranks: Sequence[int],
        ranks_per_task: int,
    ) -> None:
        self.get_source = cache(partial(submission.get_function_source, function))
        self._service = service
        self._options = options
        self._function = function
        self._is_stateless = is_stateless(function)
        self._seed = random.getrandbits(32)
        self._outcomes = OutcomeTable()
        self._queue = ItemQueue(iterables, self._outcomes)
        self._start_time = time.monotonic()
        self._deadline = self._start_time + (options.timeout or math.inf)
        initial_rate = _STATELESS_ITEM_RATE if self._is_stateless and ranks_per_task == 1 else 0
        self._item_rates = defaultdict[tuple[int, ...], float](lambda: initial_rate)
        """By partition, the items per second of its latest job."""
        self._run_ids: set[str] = set()
        self.context = submission.create_foreground_context(False, ranks)
        self._pool = PartitionPool(service, ranks, ranks_per_task, self.context)

    def run_items(self) -> list[Any]:
        queue, outcomes, abort_reason = self._queue, self._outcomes, ""
        queue.read_items(self._pool.partition_count)
        if queue.is_exhausted and not queue.read_count:
            if queue.read_error:
                raise queue.read_error
            return []
        try:
            self._run_jobs()
        except KeyboardInterrupt as error:
            if self.context.interrupts.signal_count or not self.context.interrupts.count:
                interrupt = Interrupt(getattr(error, "failures", {}), outcomes.describe_results())
                vars(interrupt)["results"] = outcomes.sort_results()
                raise interrupt from None
            abort_reason = "map was interrupted."
        except ClusterError as error:
            if not outcomes.outcome_count:
                raise
            if outcomes.outcome_count != queue.expected_count:
                abort_reason = f"map could not run the remaining items: {error}"
        if queue.read_error:
            outcomes.record_error(queue.read_count, "reading the item failed", queue.read_error)
        elif not abort_reason and outcomes.outcome_count != queue.expected_count:
            abort_reason = f"map timed out after {self._options.timeout:g} s."
        if outcomes.failures or abort_reason:
            raise outcomes.create_error(abort_reason) from queue.read_error
        return list(map(outcomes.results.__getitem__, range(queue.read_count)))

    def _run_jobs(self) -> None:
        service, ranks = self._service, self._pool.ranks
        options = replace(self._options, ranks=ranks, plot=False)
        try:
            with serialize_objects({CODE_KEY: self._function}, service.endpoint) as payload:
                submission.run_task(
                    service, options, load_code, payload, ranks, get_source=self.get_source
                )
            with closing(self.context.observer):
                try:
                    self._pool.run_workers(self._run_next_chunk, self._handle_tick)
                finally:
                    self._draw_progress(is_closed=True)
                    self._report_runs()
        finally:
            release_loaded_code(service, ranks, submission.create_foreground_context(False, ranks))

    def _handle_tick(self) -> None:
        if self._pool.is_stopping or time.monotonic() > self._deadline:
            self._queue.close()
        self._read_items()
        self._draw_progress(is_closed=False)

    def _read_items(self) -> None:
        if self._queue.is_exhausted or self._pool.is_stopping:
            return
        interrupts = self.context.interrupts
        interrupts.release()  # so that Stop ends an iterable that blocks
        try:
            if self._queue.read_items(self._pool.partition_count):
                self._pool.wake_caller()
        finally:
            interrupts.acquire()

    def _run_next_chunk(self, partition: Partition) -> bool:
        rate = self._item_rates[partition.ranks]
        if not (items := self._queue.pop_chunk(partial(self._select_chunk_size, rate))):
            return False
        if not self._queue.is_exhausted:
            self._pool.wake_caller()
        seconds = 2 * len(items) / rate if rate else 0
        budget_seconds = min(max(seconds, _MIN_CHUNK_SECONDS), _MAX_CHUNK_SECONDS)
        chunk = ChunkObserver(self._pool, partition.ranks[0], items, self._queue, self._outcomes)
        try:
            self._run_chunk_job(partition, chunk, self._create_request(items, budget_seconds))
        except CellError as error:
            chunk.record_job_error(error)
        except ClusterError as error:  # a rank has died, and the pool regroups the others
            if isinstance(error, DisconnectedError):
                raise
        finally:
            self._run_ids |= chunk.run_ids
            chunk.close_chunk()
        self._item_rates[partition.ranks] = chunk.item_rate
        return True

    def _select_chunk_size(self, item_rate: float, remaining_count: int) -> int:
        """Chunks shrink towards the end, so that all partitions finish together."""
        count = self._pool.partition_count
        size = max(remaining_count / (2 * count), item_rate * _MIN_CHUNK_SECONDS)
        size = min(size, 2 * item_rate * _MAX_CHUNK_SECONDS, self._queue.read_count / count)
        return max(1, math.ceil(size))

    def _create_request(self, items: list[Item], budget_seconds: float) -> ChunkRequest:
        return ChunkRequest(
            self._seed,
            budget_seconds,
            is_stateless=self._is_stateless and all(type(data) is tuple for _, data in items),
            formats_traceback=len(self._outcomes.failures) < MAX_SHOWN_FAILURES,
        )

    def _run_chunk_job(
        self, partition: Partition, chunk: ChunkObserver, request: ChunkRequest
    ) -> None:
        if (remaining_seconds := self._deadline - time.monotonic()) <= 0:
            self._queue.close()
            return
        with serialize_objects({ITEMS_KEY: chunk.items}, self._service.endpoint) as payload:
            spec = JobSpec(
                run_chunk,
                (payload, request),
                partition.ranks,
                self._options.name,
                self._options.timeout and remaining_seconds,
                plot=False,
                get_source=self.get_source,
                has_own_world=True,
            )
            result = partition.run_job(spec, chunk)[0]
        chunk.record_report(result.deserialize_objects()[RESULT_KEY])

    def _draw_progress(self, *, is_closed: bool) -> None:
        if (seconds := time.monotonic() - self._start_time) < _PROGRESS_DELAY_SECONDS:
            return
        count, total = self._outcomes.outcome_count, self._queue.expected_count
        text = f"map: {count} items"
        if total:
            bar = "█" * (_PROGRESS_BAR_WIDTH * count // total)
            text = f"map: {100 * count // total:3}%|{bar:{_PROGRESS_BAR_WIDTH}}| {count}/{total}"
        text += f" [{timedelta(seconds=int(seconds))}]"
        if failure_count := len(self._outcomes.failures):
            text += f", {failure_count} failed"
        for state in dict.fromkeys([False, is_closed]):  # only an open bar can be closed
            content = {"id": _PROGRESS_BAR_ID, "text": text, "is_closed": state}
            self.context.observer.on_display(self._pool.ranks[0], PROGRESS_BAR_TYPE, content)

    def _report_runs(self) -> None:
        if self._run_ids and self._options.plot:
            notice = f"Each item that logged has its own run: {len(self._run_ids)} in all."
            self.context.observer.on_notice(f"{notice} nbdist.runs() lists them.")
