"""Keeps one rank's weights and optimizer state equal to those of the other ranks."""

import warnings
import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from nbdist.collectives import allreduce, broadcast
from nbdist.collectives.group import Group
from nbdist.collectives.operands import Operand
from nbdist.collectives.reductions import allreduce_active_ranks
from nbdist.collectives.replicas import Statuses

from ..algorithms import Algorithm
from ..algorithms.registry import get_algorithm_name
from ..recovery.base import ReplicatedState
from ..recovery.copies import update_copies
from ..recovery.optimizers import get_record
from ..state import (
    broadcast_optimizer_state,
    broadcast_parameters,
    detect_weight_mismatch,
    get_named_tensors,
    list_parameters,
)
from .averager import GradientAverager
from .loss_totals import AVERAGING_DESCRIPTION, run_averaging_call
from .options import AveragingOptions

_DRIFT_CHECK_INTERVAL_UPDATES = 64  # and at every power of two
_INDEPENDENT_UPDATE_COUNT = -1  # reported by a rank that steps at its own pace


class Replica(ReplicatedState):
    """One rank's copy of the training state. Constructing one is a collective.

    It is an attribute of the wrapped optimizer, so gradients are averaged until that is freed.
    """

    is_update_incomplete: bool
    """True while `step` modifies the weights, and afterwards if it raised."""
    update_count: int
    """The number of updates since the state was last broadcast."""
    _synchronized_job_id: int

    def __init__(
        self,
        optimizer: Optimizer,
        model: torch.nn.Module | None,
        algorithm: Algorithm,
        options: AveragingOptions,
        broadcasts_initial_state: bool,
    ) -> None:
        group = algorithm.group
        self.algorithm = algorithm
        self.model = model
        self.optimizer_checks: list[Callable[[Optimizer], None]] = []
        """Called once per job. An algorithm's own `step` would bypass the optimizer's hooks."""
        self.scaler_synchronizer = get_record(optimizer).scaler_synchronizer
        self._optimizer: Optimizer = weakref.proxy(optimizer)
        self.was_broadcast = broadcasts_initial_state
        self._last_update_job_id = 0
        self._reset_update_count()
        algorithm.reset()
        if broadcasts_initial_state:
            with update_copies(self._get_tensors(), group.ranks[0], group):
                self._broadcast_state(group.ranks[0], group)
        self.averager = GradientAverager(self, options)
        shared_name = group.exchange_objects(self.averager.reducer.name, "wrapping")[0]
        group.join_listeners[shared_name] = self
        super().__init__(
            optimizer, f"DistributedOptimizer({type(optimizer).__name__})", group.ranks
        )

    @property
    def step_group(self) -> Group:
        """The ranks that take the next step together."""
        algorithm = self.algorithm
        return algorithm.group if algorithm.is_synchronous else algorithm.averaging_group

    @property
    def is_synchronized(self) -> bool:
        """Whether the ranks have compared their pending gradients in the current job."""
        return self._synchronized_job_id == self.step_group.host.state_table.job_id

    def list_parameters(self) -> list[Tensor]:
        return list_parameters(self._optimizer)

    def list_trainable_parameters(self) -> list[Tensor]:
        groups = self._optimizer.param_groups
        return [p for group in groups for p in group["params"] if p.requires_grad]

    def prepare_for_join(self) -> None:
        """Called by `join` on entry."""
        algorithm = self.algorithm
        is_in_use = self._last_update_job_id == self.step_group.host.state_table.job_id
        if is_in_use and not algorithm.is_plain_averaging and algorithm.is_synchronous:
            raise ValueError(
                f"join() is not supported with algorithm={get_algorithm_name(type(algorithm))!r}. "
                "Give the ranks equal numbers of batches, as ShardedSampler(even=True) does."
            )
        if algorithm.has_background_task:
            algorithm.stop_local_steps()

    def synchronize_after_join(self, last_rank: int) -> None:
        """Called by `join` once all ranks have joined, of which `last_rank` was the last."""
        if self.algorithm.is_plain_averaging:
            self._broadcast_state(last_rank, self.step_group)
        self.algorithm.finish_background_task()

    def average_weights(self) -> None:
        self.algorithm.stop_local_steps()
        self.algorithm.finish_background_task()
        buffers = self.model.buffers() if self.model is not None else ()
        weights = () if self.algorithm.weights_agree else self.list_trainable_parameters()
        tensors = [*weights, *(buffer for buffer in buffers if buffer.is_floating_point())]
        allreduce(tensors, "mean", inplace=True, group=self.algorithm.group)
        self.algorithm.reset()

    def record_update(self) -> None:
        self.update_count, self.is_update_incomplete = self.update_count + 1, False
        self.algorithm.steps += 1
        self._last_update_job_id = self._synchronized_job_id
        self.averager.reset_accumulation()

    def check_weight_drift(self) -> None:
        """Periodically compares checksums of the weights, and broadcasts them if they differ."""
        update_count = self.update_count
        is_due = update_count % _DRIFT_CHECK_INTERVAL_UPDATES == 0 or update_count.bit_count() == 1
        if not (is_due and self.algorithm.weights_agree):
            return
        group = self.step_group
        # While some ranks are in `join`, a broadcast is impossible.
        if (
            detect_weight_mismatch(self.list_trainable_parameters(), group)
            and group.active_subgroup is group
        ):
            warnings.warn(
                "the ranks' weights had drifted apart, so all now have those of rank "
                f"{group.ranks[0]}. Some code modifies weights or averaged gradients differently "
                "on each rank.",
                stacklevel=3,
            )
            self._broadcast_state(group.ranks[0], group)

    def synchronize_state(self) -> None:
        """Agrees once per job on the gradients that earlier jobs have left to be averaged."""
        if self.is_synchronized:
            return
        for check_optimizer in self.optimizer_checks:
            check_optimizer(self._optimizer)
        group, averager = self.step_group, self.averager
        local_status = averager.pending_pass_count, not averager.are_gradients_averaged()
        operand, label = Operand(local_status, inplace=False), "pass counts"
        averager.pending_pass_count, needs_averaging = run_averaging_call(
            lambda: allreduce_active_ranks(
                group, operand, "max", False, lambda: f"{AVERAGING_DESCRIPTION} ({label})", label
            ),
            group,
            not averager.options.average_aggregated_gradients,
        )
        if needs_averaging:
            averager.averaged_gradients = None
        self._synchronized_job_id = group.host.state_table.job_id

    @property
    def weights_agree(self) -> bool:
        """With Horovod, the user may broadcast the weights at any time before the first step."""
        return self.algorithm.weights_agree and bool(self.was_broadcast or self.algorithm.steps)

    def get_weights(self) -> dict[str, Tensor]:
        """Omits the model's other trainable parameters, which may be meant to differ by rank."""
        ids = set(map(id, self.list_parameters()))
        return {
            name: tensor
            for name, tensor in self._get_tensors().items()
            if id(tensor) in ids or (isinstance(tensor, Parameter) and not tensor.requires_grad)
        }

    def get_progress(self) -> tuple[bool, int]:
        if not self.algorithm.is_synchronous:
            return True, _INDEPENDENT_UPDATE_COUNT
        return not self.is_update_incomplete, self.update_count

    def find_optimizers(self, group: Group) -> list[Optimizer]:
        return [self.get_owner()]

    def recover_state(self, statuses: Statuses, group: Group) -> None:
        if all(status.update_count == _INDEPENDENT_UPDATE_COUNT for status in statuses.values()):
            self.scaler_synchronizer.discard_incomplete_step()
        else:
            super().recover_state(statuses, group)

    def broadcast_state(self, optimizers: list[Optimizer], root: int, group: Group) -> None:
        self._broadcast_state(root, group)
        self._synchronized_job_id = 0  # the pending gradients have yet to be compared

    def _get_tensors(self) -> dict[str, Tensor]:
        tensors = {} if self.model is None else get_named_tensors(self.model)
        named_ids = set(map(id, tensors.values()))
        unnamed = (p for p in self.list_parameters() if id(p) not in named_ids)
        return tensors | {f"optimizer's parameter {index}": p for index, p in enumerate(unnamed)}

    def _broadcast_state(self, root: int, group: Group) -> None:
        """Replaces weights, optimizer state, loss scale and step count by those of `root`."""
        broadcast_parameters(self._get_tensors(), root, group=group)
        broadcast_optimizer_state(self._optimizer, root, group=group)
        self.scaler_synchronizer.broadcast_scale(root, group)
        self.algorithm.steps = broadcast(self.algorithm.steps, root, group=group)
        self.algorithm.reset()
        self._reset_update_count()

    def _reset_update_count(self) -> None:
        self.update_count, self.is_update_incomplete = 0, False
        self._synchronized_job_id = self.step_group.host.state_table.job_id
