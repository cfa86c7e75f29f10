"""Decides when an optimizer's gradients are averaged, by counting backward passes."""

import math
import weakref
from itertools import compress
from operator import is_not
from typing import Protocol

from torch import Tensor, nn

from nbdist.collectives.executor import Handle
from nbdist.collectives.group import Group
from nbdist.compat.torch import get_post_accumulate_grad_hooks
from nbdist.errors import NbdistError

from ..algorithms import Algorithm
from ..partitions import check_partitions, compare_partitions, has_pending_partitions
from ..sparse import find_sparse_parameter_ids
from .backward import BackwardHookManager
from .joining import Accumulation, JoinHandler
from .options import AveragingOptions
from .reducer import GradientReducer


class ReplicaInterface(Protocol):
    """What a `GradientAverager` needs from the `Replica` that holds it."""

    algorithm: Algorithm
    model: nn.Module | None

    @property
    def step_group(self) -> Group: ...

    @property
    def is_synchronized(self) -> bool: ...

    def synchronize_state(self) -> None: ...

    def list_parameters(self) -> list[Tensor]: ...

    def list_trainable_parameters(self) -> list[Tensor]: ...


class GradientAverager:
    """Averages gradients after every `backward_passes_per_step` passes, or on request.

    It is the `BackwardListener` of its `hook_manager`. Constructing one is a collective.
    """

    def __init__(self, replica: ReplicaInterface, options: AveragingOptions) -> None:
        self.group = replica.algorithm.averaging_group
        self.options = options
        self.pending_pass_count = 0
        """The number of backward passes whose gradients have not been averaged yet."""
        self.averaged_gradients: list[Tensor | None] | None = None
        """The result of the last averaging, until it is applied or cleared."""
        self.is_averaging_deferred = False
        """Whether passes only accumulate, as in `no_sync`."""
        self.last_pass_job_id = -1
        self.contributor_count = self.group.size
        """The number of ranks over which the gradients were last averaged."""
        self.local_gradient_scale: float | None = None
        """The factor by which the user scaled gradients between the last pass and the averaging."""
        self._sampled_norm: Tensor | None = None
        """The norm of the sampled gradient after the last pass, if that was not averaged."""
        self._sampled_gradient: tuple[Tensor, Tensor] | None = None
        """A parameter and its gradient, to detect a `zero_grad` that bypasses the optimizer."""
        self._is_divided = False
        """Whether the gradients have been divided by their number of passes."""
        self._replica: ReplicaInterface = weakref.proxy(replica)
        self._build_reducer(replica.list_trainable_parameters())
        self._join_handler = JoinHandler(self, replica.algorithm, self.reducer.name)

    def prepare_for_scaler(self) -> bool:
        """Averages now: a GradScaler may skip `step`, and all ranks must see the same overflow.

        Returns whether the gradients have changed.
        """
        if is_pending := self.pending_pass_count > 0:
            self.synchronize_gradients()
        self._is_divided = False
        return is_pending

    def begin_pass(self) -> None:
        self._detect_cleared_gradients()
        if self._is_divided and self._replica.is_synchronized:
            self.reset_accumulation()
            raise NbdistError(
                "backward() has added to gradients that were already divided by their number of "
                "passes. Call step() or zero_grad() after every backward_passes_per_step="
                f"{self.options.backward_passes_per_step} passes."
            )
        self.averaged_gradients, self._is_divided = None, False

    def allows_overlap(self) -> bool:
        return (
            self.pending_pass_count + 1 >= self.options.backward_passes_per_step
            and not self.is_averaging_deferred
            and not self.options.average_aggregated_gradients
            and self._replica.is_synchronized
            and self.reducer.matches_parameters(
                trainable := self._replica.list_trainable_parameters()
            )
            # A user's hook might access a gradient while it is being averaged.
            and all(
                len(hooks or ()) == 1 for hooks in map(get_post_accumulate_grad_hooks, trainable)
            )
        )

    def end_pass(self, started_reductions: list[Handle]) -> None:
        self._replica.synchronize_state()
        self.pending_pass_count += 1
        self.last_pass_job_id = self.group.host.state_table.job_id
        self.local_gradient_scale = 1.0
        is_due = self.pending_pass_count >= self.options.backward_passes_per_step
        if is_due and not self.is_averaging_deferred:
            self._average_gradients(started_reductions)
        self._sample_gradient()

    def synchronize_gradients(self) -> None:
        """Averages the gradients unless they are averaged already."""
        self._replica.synchronize_state()
        if not self.are_gradients_averaged():
            self._measure_local_gradient_scale()
            self._average_gradients(None)

    def reset_accumulation(self) -> None:
        """Restarts the pass count, after the gradients have been applied or cleared."""
        self.pending_pass_count, self._is_divided = 0, False
        self.averaged_gradients = self._sampled_gradient = self.local_gradient_scale = None

    def get_accumulation(self) -> Accumulation:
        self._detect_cleared_gradients()
        return Accumulation(
            self.pending_pass_count, self.are_gradients_averaged(), self._is_divided
        )

    def set_accumulation(self, accumulation: Accumulation) -> None:
        """Declares the state of the current gradients, which may have been replaced."""
        self.reset_accumulation()
        self.pending_pass_count, is_averaged, self._is_divided = accumulation
        if is_averaged:
            self.averaged_gradients = [p.grad for p in self._replica.list_trainable_parameters()]
        self._sample_gradient()

    def are_gradients_averaged(self) -> bool:
        """False also if a `.grad` was assigned, or a parameter added, since the last averaging."""
        gradients = [parameter.grad for parameter in self._replica.list_trainable_parameters()]
        if self.averaged_gradients is None or len(gradients) != len(self.averaged_gradients):
            return False
        is_replaced = map(is_not, gradients, self.averaged_gradients)
        return all(gradient is None for gradient in compress(gradients, is_replaced))

    def _average_gradients(self, started_reductions: list[Handle] | None) -> None:
        if not started_reductions:
            trainable = self._replica.list_trainable_parameters()
            if not self.reducer.matches_parameters(trainable):
                self._build_reducer(trainable)
        divisor = max(1, self.pending_pass_count * self.options.average_aggregated_gradients)
        has_new_partitions = self.reducer.average_gradients(
            divisor, started_reductions, has_pending_partitions()
        )
        joined_count = self._join_handler.merge_joined_gradients(
            self.options.average_aggregated_gradients
        )
        self.contributor_count = self.group.active_subgroup.size + joined_count
        self.pending_pass_count, self._is_divided = 0, divisor > 1
        self.averaged_gradients = [parameter.grad for parameter in self.reducer.parameters]
        if not (self.reducer.buckets and self._replica.algorithm.is_plain_averaging):
            check_partitions(self._replica.step_group)  # the signal has not reached all its ranks
        elif has_new_partitions:
            compare_partitions(self.group)

    def _sample_gradient(self) -> None:
        """Records the smallest dense gradient, while later changes to it matter."""
        self._sampled_gradient = None
        if self.pending_pass_count or self._is_divided:
            for parameter in self._parameters_by_size:
                if (gradient := parameter.grad) is not None and not gradient.is_sparse:
                    self._sampled_gradient = parameter, gradient
                    self._sampled_norm = gradient.norm()
                    return

    def _detect_cleared_gradients(self) -> None:
        sample = self._sampled_gradient
        if sample and sample[0].grad is not sample[1]:
            self.reset_accumulation()

    def _measure_local_gradient_scale(self) -> None:
        sample, self.local_gradient_scale = self._sampled_gradient, None
        is_comparable = self.pending_pass_count and self._replica.algorithm.is_plain_averaging
        if is_comparable and sample and sample[0].grad is sample[1]:
            scale = float(sample[1].norm() / self._sampled_norm)
            self.local_gradient_scale = scale if math.isfinite(scale) else None

    def _build_reducer(self, trainable: list[Tensor]) -> None:
        """Creates buckets for `trainable`, and hooks for these and for frozen parameters."""
        sparse_ids = find_sparse_parameter_ids(self._replica.model)
        self.reducer = GradientReducer(trainable, sparse_ids, self._replica.algorithm, self.options)
        self._parameters_by_size = sorted(trainable, key=Tensor.numel)
        differentiable = [
            p for p in self._replica.list_parameters() if p.is_floating_point() or p.is_complex()
        ]
        self.hook_manager = BackwardHookManager(self, differentiable)
