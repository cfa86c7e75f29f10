"""The messages by which a trial's ranks learn whether it is pruned.

A report is a `log` call with the objective. Each rank counts its own from 0, and sends some.
"""

from dataclasses import dataclass

from .jobs import ControlMessage, RankMessage


@dataclass
class ObjectiveReport(RankMessage):
    """The rank waits for the `PruningVerdict` of report `index`."""

    job_id: int
    index: int
    value: float
    is_overdue: bool = False
    """Whether it is repeated after a timeout, so that the other ranks' values are not awaited."""


@dataclass
class PruningVerdict(ControlMessage):
    """Is made once for a report, and sent to all ranks of the job."""

    job_id: int
    index: int
    next_index: int
    """The next report to send."""
    is_pruned: bool
    stops_at_report: bool
    """Whether every rank logs the objective. If not, they stop as they do after an interrupt."""


@dataclass
class StopRequest(RankMessage):
    """The pruned trial's ranks have no collective to stop at, so they are interrupted at once."""

    job_id: int
