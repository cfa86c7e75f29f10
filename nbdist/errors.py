"""The exceptions that nbdist raises."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


class NbdistError(RuntimeError):
    """The base class of all of nbdist's errors.

    Example:
        >>> try:
        ...     cluster.execute("train()")
        ... except nbdist.NbdistError as error:
        ...     print(error)
    """


class MismatchError(NbdistError):
    """The ranks called different collectives, or one collective with incompatible arguments.

    Example:
        >>> nbdist.allreduce(np.zeros(1 + nbdist.rank()))  # raises, since the shapes differ
    """

    call_descriptions: Sequence[str] = ()
    """Each rank's call, in rank order, if the error is a collective's."""


class PeerError(NbdistError):
    """A collective cannot complete, because a peer raised, finished its cell or died.

    Example:
        >>> if nbdist.rank() == 0:
        ...     nbdist.barrier()  # raises, since the other ranks finish without this call
    """


class ClusterError(NbdistError):
    """The cluster could not start, or cannot accept the request.

    Example:
        >>> cluster.stop()
        >>> cluster.execute("1")  # raises
    """

    def _render_traceback_(self) -> list[str]:
        """IPython shows this instead of the kernel's frames, which would not help the user."""
        return f"\x1b[31mClusterError\x1b[0m: {self}".splitlines()


class DisconnectedError(ClusterError):
    """This client has lost its detached cluster, which may still be running."""


class TrialPruned(BaseException):
    """Ends a pruned trial on a rank. It is no `Exception`, so `except Exception` lets it pass."""


@dataclass(frozen=True)
class Failure:
    """How a job failed on one rank."""

    name: str
    """The name of the exception's type."""
    message: str
    traceback: str = ""
    """As IPython formats it, with ANSI colour codes."""
    is_debuggable: bool = False
    """Whether the rank retained the exception's frames for post-mortem debugging."""
    may_differ_from_peers: bool = False
    """Whether the rank was interrupted elsewhere than at a point that all ranks had reached."""


class CellError(NbdistError):
    """A cell or function failed on at least one rank.

    Args:
        message: The plain text of the error.
        failures: The `name`, `message` and `traceback` of each failure, by rank. It is available
            as the attribute `failures`.
        rendered: What IPython shows instead of a traceback. The default is `message`.

    Example:
        >>> try:
        ...     cluster.execute("1 / nbdist.rank()")
        ... except nbdist.CellError as error:
        ...     print(error.failures[0].name)
        ZeroDivisionError
    """

    abort_reason = ""
    """Completes "the cell ..." after a timeout or deadlock."""

    def __init__(
        self, message: str, failures: Mapping[int, Failure] | None = None, rendered: str = ""
    ) -> None:
        super().__init__(message)
        self.failures = dict(sorted((failures or {}).items()))
        self._rendered = rendered or message

    def add_hint(self, hint: str) -> None:
        """Appends the line `hint` to what IPython shows."""
        self._rendered = f"{self._rendered.rstrip()}\n{hint}"

    def _render_traceback_(self) -> list[str]:
        return self._rendered.splitlines()


class MapError(CellError):
    """Some items of `Cluster.map` failed, or could not run.

    Attributes:
        results: Those of the other items, by index.
        failures: The `name`, `message` and `traceback` of each failure, by index.

    Example:
        >>> try:
        ...     cluster.map(lambda x: 1 / x, [1, 0, 2])
        ... except nbdist.MapError as error:
        ...     print(error.results, list(error.failures))
        {0: 1.0, 2: 0.5} [1]
    """

    results: dict[int, Any]
