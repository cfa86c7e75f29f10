"""Follows the job of one chunk, and decides what becomes of each of its items."""

from typing import Any

from nbdist.errors import CellError, Failure
from nbdist.protocol.maps import CHUNK_REPORT_TYPE, START_MARKER, ChunkReport, Item
from nbdist.service.partitions import PartitionPool, QueuedObserver
from nbdist.supervisor.failures import is_rank_exit, select_root_causes
from nbdist.tracking.run import Run

from .item_queue import ItemQueue
from .outcomes import OutcomeTable


class ChunkObserver(QueuedObserver):
    """Records outcomes, and returns unstarted items to `queue` as soon as the rank reports."""

    def __init__(
        self,
        pool: PartitionPool,
        rank: int,
        items: list[Item],
        queue: ItemQueue,
        outcomes: OutcomeTable,
    ) -> None:
        super().__init__(pool)
        self.items = items
        """Those that have not been returned."""
        self.run_ids: set[str] = set()
        self.item_rate = 0.0
        self._rank = rank
        self._queue = queue
        self._outcomes = outcomes
        self._started_count = 0

    def on_text(self, rank: int, stream_name: str, text: str, /) -> None:
        if rank == self._rank:
            self._started_count += text.count(START_MARKER)
        if text := text.replace(START_MARKER, ""):
            super().on_text(rank, stream_name, text)

    def on_display(self, rank: int, message_type: str, content: dict[str, Any], /) -> None:
        if message_type != CHUNK_REPORT_TYPE:
            super().on_display(rank, message_type, content)
        elif rank == self._rank:  # else it is a dead rank's, whose items have been handled
            self.record_report(content["report"])

    def on_run_updated(self, run: Run) -> None:
        """A plot and a summary for each item would flood the cell."""
        self.run_ids.add(run.id)

    def record_report(self, report: ChunkReport) -> None:
        self._queue.return_items(self.items[report.started_count :])
        del self.items[report.started_count :]
        self._outcomes.record_outcomes(report.outcomes)
        self.item_rate = report.item_rate

    def record_job_error(self, error: CellError) -> None:
        """Attributes `error` to the item that was running."""
        causes = list(select_root_causes(error.failures).values())
        # A dead rank's last output is part of its traceback.
        count = self._started_count + sum(c.traceback.count(START_MARKER) for c in causes)
        traceback = "\n".join(error._render_traceback_()).replace(START_MARKER, "").strip()
        if error.abort_reason:
            failure = Failure("CellError", f"it {error.abort_reason}", traceback)
        elif is_rank_exit(causes[0]):  # the job's own advice disregards ranks that were busy
            text = causes[0].traceback.replace(START_MARKER, "").strip()
            advice = "`%distributed restart --keep-all` continues on new ranks."
            failure = Failure(causes[0].name, f"its rank {causes[0].message}", f"{text}\n{advice}")
        else:
            failure = Failure(causes[0].name, causes[0].message, traceback)
        for index, _ in self.items[: max(count, 1)][-1:]:
            if index in self._outcomes.arguments:
                self._outcomes.record_failure(index, failure)

    def close_chunk(self) -> None:
        """Returns the items with no outcome, such as those whose results died with the rank."""
        unfinished = self._outcomes.arguments
        self._queue.return_items([item for item in self.items if item[0] in unfinished])
        self._queue.close_chunk()
