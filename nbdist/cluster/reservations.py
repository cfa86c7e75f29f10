"""Gives each call or job of a client the exclusive use of its ranks."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Self

from nbdist.errors import ClusterError
from nbdist.system.interrupts import InterruptGuard
from nbdist.system.rank_format import format_rank_ranges, format_ranks

_MAX_LABEL_CHARACTERS = 60


@dataclass(frozen=True)
class Holder:
    """Describes a call or job in a refusal."""

    get_label: Callable[[], str]
    """Called only for a refusal, since finding a function's source is slow."""
    is_background: bool = False
    reason: str = ""
    """A clause on why it needs more ranks than the user has selected."""


@dataclass(eq=False)
class Reservation:
    """A context manager that releases `ranks`. Any thread may exit it."""

    ranks: frozenset[int]
    holder: Holder
    _table: ReservationTable
    thread: threading.Thread = field(default_factory=threading.current_thread)
    """The only one that may reserve these ranks again. Assign it to transfer the reservation."""
    interrupts: InterruptGuard | None = None
    """Of a call that runs many jobs, which `Cluster.interrupt` must also reach between them."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._table.release_ranks(self)


class ReservationTable:
    """The reservations of one cluster. Any thread may call its methods."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reservations: list[Reservation] = []
        """Oldest first. A rank belongs to the newest one that includes it."""

    def reserve_ranks(self, ranks: Iterable[int], holder: Holder) -> Reservation:
        """Reserves all of `ranks` without blocking, or else none, and raises `ClusterError`."""
        reservation = Reservation(frozenset(ranks), holder, self)
        with self._lock:
            owners = self.get_owners()
            conflicts = dict.fromkeys(
                owners[rank]
                for rank in sorted(reservation.ranks & owners.keys())
                if owners[rank].thread is not reservation.thread
            )
            if not conflicts:
                self._reservations.append(reservation)
                return reservation
        raise ClusterError(_describe_refusal(reservation, conflicts))

    def release_ranks(self, reservation: Reservation) -> None:
        self._reservations.remove(reservation)

    def get_owners(self) -> dict[int, Reservation]:
        """Returns the reservation of each reserved rank."""
        return {rank: owner for owner in self._reservations.copy() for rank in owner.ranks}


def format_code_label(code: str, cell_number: int | None = None) -> str:
    """Returns the cell's number, if any, and the start of its first line."""
    line = next(filter(None, (line.strip() for line in code.splitlines() if line[:1] != "#")), "")
    if len(line) > _MAX_LABEL_CHARACTERS:
        line = f"{line[:_MAX_LABEL_CHARACTERS]}…"
    return f"`{line}`" if cell_number is None else f"In[{cell_number}], `{line}`"


def _describe_refusal(request: Reservation, conflicts: Iterable[Reservation]) -> str:
    lines = [f"{request.holder.reason}, but"] if request.holder.reason else []
    for conflict in conflicts:
        holder = conflict.holder
        subject = f"{format_ranks(conflict.ranks)} ({holder.get_label()})"
        if holder.reason:
            subject += f": {holder.reason}"
        if holder.is_background:
            option = f"--ranks {format_rank_ranges(sorted(conflict.ranks), ',')}"
            lines.append(
                f"a background cell is still running on {subject}. `%distributed wait {option}` "
                f"waits for it, and `%distributed interrupt {option}` stops it."
            )
        else:
            lines.append(f"another thread is using {subject}; wait for its call to return.")
    return "\n".join(lines)
