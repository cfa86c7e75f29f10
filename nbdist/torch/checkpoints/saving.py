"""`save_checkpoint`."""

import socket
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from nbdist.collectives import seeding
from nbdist.errors import MismatchError, NbdistError
from nbdist.system import background_write
from nbdist.system.interrupts import InterruptGuard
from nbdist.system.rank_format import format_rank_table
from nbdist.tracking.attempts import capture_log_position
from nbdist.tracking.lifecycle import ensure_current_run

from ..sampler import drop_samplers
from ..sampler_positions import capture_positions
from . import chunks, directories, files, states
from .peers import Peers
from .records import Entry, RandomState, RankRecord
from .replication import Replication


def save_checkpoint(**objects: Any) -> None:
    """Saves `objects` in the current run, which keeps its newest 3 checkpoints. A collective.

    Each rank's random state and the position of each `ShardedSampler` are included. It returns once
    the state is copied, and writes in the background. A cell or script ends only after the write.

    Args:
        **objects: Models, optimizers, other objects with a `state_dict`, and picklable values,
            under the same names on all ranks. Each rank's own state is saved.

    Raises:
        NbdistError: The previous write has failed, or the hosts do not share the store.

    Example:
        >>> if step % 100 == 0:
        ...     save_checkpoint(model=model, optimizer=optimizer, step=step)
    """
    peers, objects = Peers("save_checkpoint()"), drop_samplers(objects)
    entries: dict[str, Entry] = {}
    tensors: dict[str, Tensor] = {}

    def describe_state() -> tuple[str, dict[str, Hashable]]:
        background_write.finish_write()
        ensure_current_run()
        replicated_keys = _collect_state(objects, entries, tensors)
        if any(
            isinstance(t, DTensor) and t.device_mesh.size() > peers.size for t in tensors.values()
        ):
            raise NbdistError("a tensor is sharded, so call save_checkpoint() on all ranks")
        names = ", ".join(sorted(objects)) or "no names"
        return names, chunks.describe_shareable_tensors(tensors, replicated_keys)

    names, descriptions = zip(*peers.gather_results(describe_state), strict=True)
    if len(set(names)) > 1:
        raise MismatchError(
            f"save_checkpoint() got different names:\n{format_rank_table(dict(enumerate(names)))}\n"
            "Pass the same names on all ranks."
        )
    partial = peers.broadcast_result(
        lambda: directories.create_partial_directory(ensure_current_run())
    )
    guard = InterruptGuard()
    try:
        guard.acquire_collectively(lambda: peers.gather_results(lambda: _require_visible(partial)))
        own_chunks, stored_keys = chunks.select_chunks(tensors, descriptions, peers.rank)
        record = RankRecord(
            entries,
            stored_keys,
            RandomState.capture_state(),
            seeding.shared_seed.value,
            capture_positions(),
            capture_log_position(),
        )
        staged = [*chunks.stage_chunks(own_chunks), files.encode_record(record, peers.rank)]
        background_write.start_write(
            lambda: files.write_chunks(partial, staged, peers.rank, peers.size),
            f"a checkpoint in {partial.parent}",
        )
    finally:
        guard.release()


def _collect_state(
    objects: dict[str, Any], entries: dict[str, Entry], tensors: dict[str, Tensor]
) -> set[str]:
    """Fills `entries` and `tensors`, and returns the keys of the replicated tensors."""
    replication = Replication()
    addresses: set[int] = set()
    for name, value in sorted(objects.items()):  # since a `state_dict` may be a collective
        state = states.get_state(value)
        entries[name] = Entry(
            states.get_kind(value),
            states.pickle_state(name, state, tensors),
            states.describe_layout(value, state),
            replication.is_data_parallel(value),
        )
        addresses |= replication.list_addresses(value)
    return {
        k for k, t in tensors.items() if not isinstance(t, DTensor) and t.data_ptr() in addresses
    }


def _require_visible(partial: Path) -> None:
    if not partial.is_dir():
        raise NbdistError(
            f"host {socket.gethostname()} does not share {partial.parent} with rank 0. "
            f"{directories.SHARED_STORE_ADVICE}"
        )
