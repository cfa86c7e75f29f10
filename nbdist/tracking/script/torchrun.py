"""Under torchrun there is no nbdist world, so the ranks communicate through the agent's store.

Any rank may be the only one that logs, and may exit first. So the writer is whichever rank holds a
lease, which it passes on at exit.
"""

import io
import os
import pickle
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

lazy from torch.distributed import DistError, PrefixStore, TCPStore  # type: ignore[attr-defined]

from nbdist.collectives import world
from nbdist.errors import NbdistError
from nbdist.system.environment import get_launcher_size
from nbdist.system.exit_status import PARENT_RANK_VARIABLE

from ..notices import post_notice
from ..registry import registry
from ..run import Status
from ..saver import EXIT_FLUSH_TIMEOUT_SECONDS
from ..store import get_runs_directory
from .merger import RankMessage, RunMerger
from .relay import FAILURE_SAVE_TIMEOUT_SECONDS, Relay, split_bytes

_STORE_TIMEOUT = timedelta(seconds=30)
_CHUNK_BYTES = 1 << 22  # the store refuses values over 8 MiB
_LEASE_DELAY_SECONDS = 2  # for ranks other than 0, so that the run is normally on rank 0's host
_PEER_EXIT_TIMEOUT_SECONDS = 30
_BROADCAST_TIMEOUT_SECONDS = 600
_POLL_INTERVAL_SECONDS = 0.02
_LEASE_KEY, _INDEX_KEY, _FAILURE_KEY = "writer", "messages", "failure"
_RECORD_NAMES_BY_MODULE = {
    "array": ("array", "_array_reconstructor"),
    "builtins": ("complex",),
    "collections": ("deque",),
    "nbdist.comet.options": ("CometOptions",),
    "nbdist.tracking.activity": ("Activity",),
    "nbdist.tracking.deltas": ("RunDelta",),
    "nbdist.tracking.media.artifacts": ("Artifact",),
    "nbdist.tracking.media.files": ("ArtifactChunk", "ArtifactCommit", "MediaFile", "RunFiles"),
    "nbdist.tracking.outcome": ("SweepPosition",),
    "nbdist.tracking.run": ("LoggerCall", "Run", "RunHeader"),
    "nbdist.tracking.run_params": ("ParamEdits", "RunParams"),
    "nbdist.tracking.script.merger": ("RankMessage", "RunUpdate"),
}


class _RecordUnpickler(pickle.Unpickler):
    """Reads only plain data and a run's records, since anyone can write to torchrun's store."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _RECORD_NAMES_BY_MODULE.get(module, ()):
            raise NbdistError(
                f"a value in torchrun's store was discarded, since it refers to {module}.{name}, "
                "which is not part of a run. Check who can reach MASTER_PORT."
            )
        return super().find_class(module, name)


def unpickle_record(data: bytes) -> Any:
    return _RecordUnpickler(io.BytesIO(data)).load()


def get_torchrun_placement() -> tuple[int, int] | None:
    """Returns the rank and the world size, if this is one of several processes of torchrun's."""
    if world.current_world or world.join_forbidden_reason or PARENT_RANK_VARIABLE in os.environ:
        return None
    if "TORCHELASTIC_RUN_ID" not in os.environ or get_launcher_size() > 1:
        return None
    size = int(os.environ.get("WORLD_SIZE", "1"))
    return (int(os.environ["RANK"]), size) if size > 1 else None


class TorchrunRelay(Relay):
    """Each rank queues its chunks under its own key, and then their number in a common queue."""

    def __init__(self, rank: int) -> None:
        self._store = _connect_store(rank)
        self._broadcast_count = 0
        self._has_unsaved_failure = False
        self._merger: RunMerger | None = None
        self._lease_time = time.monotonic() + (_LEASE_DELAY_SECONDS if rank else 0)
        super().__init__(rank, self._agree_on_value("launch", (time.time(), uuid.uuid4().hex)))

    def broadcast_value[T](self, value: T, call_name: str) -> T:
        """Returns rank 0's `value`. Rank 0 never waits, so it may be the only one to call."""
        self._broadcast_count += 1
        key = f"value/{self._broadcast_count}"
        deadline = time.monotonic() + _BROADCAST_TIMEOUT_SECONDS
        while self.rank and not self._store.check([key]):
            if time.monotonic() > deadline:
                raise NbdistError(
                    f"rank {self.rank} has waited {_BROADCAST_TIMEOUT_SECONDS} s for rank 0 to "
                    f"call {call_name}. Call it on all ranks."
                )
            time.sleep(_POLL_INTERVAL_SECONDS)
        return self._agree_on_value(key, value)

    def _agree_on_value[T](self, key: str, value: T) -> T:
        """Returns the `value` of the first rank to offer one."""
        result: T = unpickle_record(self._store.compare_set(key, "", pickle.dumps(value)))  # type: ignore[arg-type]
        return result

    def _get_merger(self) -> RunMerger | None:
        if not self._merger and time.monotonic() >= self._lease_time:
            with suppress(DistError):  # the store is gone, which `_send_message` reports
                if int(self._store.compare_set(_LEASE_KEY, "", str(self.rank))) == self.rank:
                    directory = self._agree_on_value("directory", str(get_runs_directory()))
                    self._merger = RunMerger(Path(directory))
        return self._merger

    def _send_message(self, message: RankMessage) -> None:
        chunks = split_bytes(pickle.dumps(message), _CHUNK_BYTES)
        try:
            for chunk in chunks:
                self._store.queue_push(f"chunks/{self.rank}", bytes(chunk))
            self._store.queue_push(_INDEX_KEY, f"{self.rank} {len(chunks)}")
        except DistError as error:
            raise ConnectionError("torchrun's store is unreachable") from error

    def _is_delivering(self) -> bool:
        with suppress(DistError):  # the store is gone
            return self._store.queue_len(f"chunks/{self.rank}") > 0
        return False

    def _receive_messages(self) -> list[RankMessage]:
        messages = []
        with suppress(DistError):  # the store is gone, and the others save their own points
            for _ in range(self._store.queue_len(_INDEX_KEY)):
                rank, chunk_count = map(int, self._store.queue_pop(_INDEX_KEY).split())
                chunks = [self._store.queue_pop(f"chunks/{rank}") for _ in range(chunk_count)]
                try:
                    messages.append(unpickle_record(b"".join(chunks)))
                except NbdistError as error:
                    post_notice(f"nbdist: {error}")
        self._has_unsaved_failure |= any(m.exit_status not in (None, "finished") for m in messages)
        return messages

    def _relay_updates(self, exit_status: Status | None = None) -> None:
        with self._lock, suppress(DistError):
            super()._relay_updates(exit_status)
            if self._has_unsaved_failure:
                self._has_unsaved_failure = False
                registry.saver.flush_runs(FAILURE_SAVE_TIMEOUT_SECONDS)
                self._store.set(_FAILURE_KEY, "saved")

    def _finish_transfers(self, has_failed: bool) -> None:
        with self._lock, suppress(DistError):  # the store is gone
            self._is_stopped = True
            # A sender that saw the lease as taken relies on its holder to look once more.
            while self._merger or (
                self._store.queue_len(_INDEX_KEY) and not self._store.check([_LEASE_KEY])
            ):
                if merger := self._get_merger():
                    self._release_lease(merger, 0 if has_failed else _PEER_EXIT_TIMEOUT_SECONDS)
                else:
                    time.sleep(_POLL_INTERVAL_SECONDS)
            # Once a failed rank has exited, torchrun terminates the writer.
            deadline = time.monotonic() + FAILURE_SAVE_TIMEOUT_SECONDS * has_failed
            while time.monotonic() < deadline and (
                self._store.check([_LEASE_KEY]) and not self._store.check([_FAILURE_KEY])
            ):
                time.sleep(_POLL_INTERVAL_SECONDS)

    def _release_lease(self, merger: RunMerger, timeout: float) -> None:
        """First waits for the ranks that are still logging, which may not see this file system."""
        deadline = time.monotonic() + timeout
        self._relay_updates()
        while merger.list_running_ranks() and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)
            self._relay_updates()
        merger.disconnect_ranks(self.rank)
        registry.flush_outputs(EXIT_FLUSH_TIMEOUT_SECONDS)
        self._merger = None
        self._store.delete_key(_LEASE_KEY)


def _connect_store(rank: int) -> PrefixStore:
    """Returns keys of this launch's own: the store outlives a restart, and a shell's script."""
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    # Each node counts its own restarts.
    is_single_node = os.environ.get("GROUP_WORLD_SIZE") == "1"
    prefix = f"nbdist/{os.environ.get('TORCHELASTIC_RESTART_COUNT') if is_single_node else ''}"
    try:
        store = TCPStore(*address, timeout=_STORE_TIMEOUT)
        return PrefixStore(f"{prefix}/{store.add(f'{prefix}/processes/{rank}', 1)}", store)
    except DistError as error:
        raise NbdistError(
            f"rank {rank} cannot reach torchrun's store at {address[0]}:{address[1]}, through "
            "which the ranks share a run. Call torch.distributed.init_process_group() first."
        ) from error
