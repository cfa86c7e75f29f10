"""Orders the jobs of a supervisor process, whichever clients have submitted them."""

from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait

_MAX_THREAD_COUNT = 4096  # a thread starts only if no other is idle


class JobQueue:
    """Runs functions that share a rank in order, and others at once. One thread submits them."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_MAX_THREAD_COUNT, "nbdist job")
        self._latest_futures: dict[int, Future[None]] = {}
        """By rank."""

    def submit_function(self, ranks: Collection[int], function: Callable[[], None]) -> None:
        predecessors = {future for rank in ranks if (future := self._latest_futures.get(rank))}

        def run_in_order() -> None:
            wait(predecessors)
            function()

        self._latest_futures |= dict.fromkeys(ranks, self._executor.submit(run_in_order))

    def wait_until_empty(self, timeout_seconds: float) -> None:
        wait(self._latest_futures.copy().values(), timeout_seconds)
