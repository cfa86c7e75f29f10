"""Lets an interrupt end all members of a group on entering the same collective.

A member that should stop calls a barrier in place of the collective. That matches no other call,
so no member completes the collective, and all learn why from the diagnosis of the mismatch.
"""

from typing import NoReturn

from nbdist.errors import PeerError


class StopError(PeerError):
    """A collective was replaced by a stop point. The main thread raises an interrupt instead."""

    job_id: int
    group_size: int


class StopPolicy:
    """Selects the collective at which a job stops. This base class, for scripts, selects none."""

    def __init__(self) -> None:
        self.requested_job_id = 0
        """The last job that was requested to stop. Its calls bypass their group's fast path."""
        self.external_call_count = 0
        """The number of collectives that the current job has made on Gloo or NCCL groups."""

    def should_stop(self, group_size: int, *, is_pair: bool, is_asynchronous: bool) -> bool:
        """Returns whether to stop in place of the call that the current thread is entering."""
        return False

    def handle_stop(self, error: StopError) -> None:
        """Raises `KeyboardInterrupt` if the current thread should raise that and not `error`."""

    def handle_failed_call(self) -> None:
        """Raises a requested interrupt, since the ranks can no longer reach a common point."""


policy = StopPolicy()


def raise_stop(job_id: int, group_size: int) -> NoReturn:
    """Ends a call at which all `group_size` members of its group stop."""
    error = StopError("the collective was cancelled, because its cell was interrupted")
    error.job_id, error.group_size = job_id, group_size
    policy.handle_stop(error)
    raise error from None
