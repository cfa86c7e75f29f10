"""The recovery that all kinds of data-parallel training share."""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from nbdist.collectives.group import Group
from nbdist.collectives.replicas import (
    ReplicaStatus,
    Statuses,
    have_diverged,
    register_replica,
    select_source_rank,
)
from nbdist.collectives.world import get_world
from nbdist.compat.torch import get_tensor_version
from nbdist.errors import MismatchError

from ..state import compute_checksum, is_plain_tensor
from .optimizers import find_common_optimizers, get_record, list_records, track_scalers
from .schedules import broadcast_schedules

_SAMPLED_TENSOR_COUNT = 8


class ReplicatedState:
    """One rank's replica of the state that `owner` trains. It is tracked while both are alive."""

    _checksum: int | None

    def __init__(self, owner: object, label: str, ranks: Sequence[int]) -> None:
        self._ranks = tuple(ranks)
        self.get_owner: Callable[[], Any] = weakref.ref(owner)
        self._is_receiving, self._sampled_elements = False, ""
        self._reset_modification_tracking()
        track_scalers()
        register_replica(self, label, self._ranks)

    @property
    def ranks(self) -> tuple[int, ...]:
        """The ranks that hold the other replicas, and this one."""
        return self._ranks

    @property
    def weights_agree(self) -> bool:
        """Whether the weights should be equal on all ranks between steps."""
        return True

    def get_weights(self) -> dict[str, Tensor]:
        """Returns the parameters by names that are equal on all ranks."""
        raise NotImplementedError

    def get_progress(self) -> tuple[bool, int]:
        """Returns whether the last update was completed, and the number of updates."""
        records = list_records(self._weight_ids)
        is_complete = not any(record.is_update_incomplete for record in records)
        return is_complete, sum(record.update_count for record in records)

    def find_optimizers(self, group: Group) -> list[Optimizer]:
        """Returns the optimizers of the weights, in an order that the ranks share."""
        return find_common_optimizers(self.get_weights(), group)

    def discard_iteration(self, group: Group) -> None:
        """Drops what an unfinished forward or backward pass has left behind. A collective."""

    def broadcast_state(self, optimizers: list[Optimizer], root: int, group: Group) -> None:
        """Replaces the weights and the state of `optimizers` by those of `root`."""
        raise NotImplementedError

    def get_status(self, with_checksum: bool) -> ReplicaStatus:
        """Reads all weights only if they were modified, since it runs after every job."""
        is_complete, update_count = self.get_progress()
        signature = *self._compute_signature(with_checksum), update_count
        if signature != self._signature:
            job_id = get_world().host.state_table.job_id
            write_count = signature[0] - self._signature[0]
            self._reset_modification_tracking(with_checksum)
            self._modified_job_id, self._write_count = job_id, write_count
        is_compared = with_checksum and self.weights_agree
        if is_compared and self._checksum is None:
            self._checksum = compute_checksum(self._plain_weights)
        return ReplicaStatus(
            is_complete and not self._is_receiving,
            self._modified_job_id,
            update_count,
            self._write_count,
            self._checksum if is_compared else None,
        )

    def recover_state(self, statuses: Statuses, group: Group) -> None:
        """Gives all ranks the most recent complete state. A collective."""
        self.discard_iteration(group)
        optimizers, root = self.find_optimizers(group), group.ranks[0]
        for optimizer in optimizers:
            get_record(optimizer).scaler_synchronizer.discard_incomplete_step()
        if has_diverged := have_diverged(statuses):
            root = select_source_rank(statuses)
            self._is_receiving = root != group.host.rank
            try:
                self.broadcast_state(optimizers, root, group)
            except MismatchError as error:  # this job may be the one that builds a new model
                print(f"The replicas were left as they are, since {error}", file=sys.stderr)
        broadcast_schedules(optimizers, root, group)
        if has_diverged:
            for record in list_records(self._weight_ids):
                record.update_count, record.is_update_incomplete = 0, False
            self._reset_modification_tracking()
            self._is_receiving = False

    def _reset_modification_tracking(self, may_block: bool = True) -> None:
        weights = self.get_weights().values()
        self._weight_ids = set(map(id, weights))
        self._plain_weights = list(filter(is_plain_tensor, weights))
        nonempty = [weight for weight in self._plain_weights if weight.numel()]
        self._sampled_weights = nonempty[:: len(nonempty) // _SAMPLED_TENSOR_COUNT + 1]
        self._signature = *self._compute_signature(may_block), self.get_progress()[1]
        self._checksum = None
        self._modified_job_id = self._write_count = 0

    def _compute_signature(self, may_block: bool) -> tuple[int, str]:
        """A write through `.data` changes no version, so a few elements are read as well.

        After a failed job, reading a GPU's memory may block. The previous sample is then reused.
        """
        weights = list(filter(is_plain_tensor, self._sampled_weights))
        if may_block or all(weight.is_cpu for weight in weights):
            self._sampled_elements = repr(
                [(w.dtype, w.data[(0,) * w.ndim].item()) for w in weights if w.numel()]
            )
        return sum(map(get_tensor_version, self._plain_weights)), self._sampled_elements
