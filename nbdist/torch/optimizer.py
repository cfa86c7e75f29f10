"""`DistributedOptimizer`, the entry point of data-parallel training. Its parts are in `optim/`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from nbdist.collectives import allreduce
from nbdist.collectives.group import Group
from nbdist.collectives.replicas import unregister_replica
from nbdist.collectives.world import get_world
from nbdist.compat.torch import GradScalerHookMixin, mark_scaler_overflow
from nbdist.serialization import pickling
from nbdist.system.interrupts import InterruptGuard

from .algorithms import Algorithm
from .algorithms.checkpointing import get_algorithm_state, load_algorithm_state
from .algorithms.registry import create_algorithm, describe_algorithm, validate_algorithm
from .backend.implicit_group import init_implicit_group
from .optim.buffers import BufferScope, BufferSynchronizer
from .optim.fusion import FusedUpdate
from .optim.hyperparameters import require_equal_update
from .optim.options import AveragingOptions
from .optim.owner import find_model
from .optim.replica import Replica
from .state import broadcast_parameters, list_parameters, require_equal_across_ranks

# All other attributes are stored on the wrapped optimizer. Schedulers replace `step` with a
# function that calls the wrapper's.
_WRAPPER_ATTRIBUTES = ("optimizer", "step")


class DistributedOptimizer(GradScalerHookMixin, Optimizer):
    """Wraps an optimizer so that the ranks train as one process would on their combined batches.

    Wrapping is a collective that broadcasts the first rank's parameters and optimizer state. From
    then on, gradients have been averaged by the time `backward()` returns.

    Args:
        optimizer: The optimizer to wrap. A `DistributedOptimizer` is unwrapped first.
        model: Its buffers and frozen parameters are broadcast too, and each step keeps its buffers
            equal. By default, the module that holds the optimizer's parameters.
        algorithm: A name, or a subclass or instance of `Algorithm`. The default is the exact mean.
            "bytegrad", "qadam", "decentralized", "low_precision_decentralized" and "async" trade
            exactness for less communication.
        compression: "fp16" or "bf16", the dtype in which gradients are sent.
        backward_passes_per_step: How many passes are accumulated locally before averaging.
        average_aggregated_gradients: Whether to divide gradients by the number of passes too.
        group: The ranks that train together. By default, all.
        **algorithm_options: The arguments of the algorithm's constructor.

    Example:
        >>> optimizer = DistributedOptimizer(torch.optim.Adam(model.parameters()), model)
        >>> model(x).square().mean().backward()
        >>> optimizer.step()
    """

    _broadcasts_initial_state = True

    def __init__(
        self,
        optimizer: Optimizer,
        model: torch.nn.Module | None = None,
        *,
        algorithm: str | type[Algorithm] | Algorithm = "gradient_allreduce",
        compression: str | None = None,
        backward_passes_per_step: int = 1,
        average_aggregated_gradients: bool = False,
        group: Group | None = None,
        **algorithm_options: Any,
    ) -> None:
        # `Optimizer.__init__` is skipped: the wrapped optimizer holds all state, even `_replica`.
        group = group or get_world()
        self.optimizer = group.validate_arguments(lambda: _unwrap_optimizer(optimizer, model))
        options = group.validate_arguments(
            lambda: AveragingOptions(
                compression, backward_passes_per_step, average_aggregated_gradients
            )
        )
        instance = group.validate_arguments(lambda: create_algorithm(algorithm, algorithm_options))
        descriptions = [type(self.optimizer).__name__, str(options), describe_algorithm(instance)]
        require_equal_across_ranks(descriptions, "optimizers", group)
        instance.attach_optimizer(self.optimizer, group)
        group.validate_arguments(lambda: validate_algorithm(instance, compression, model))
        model, owner = find_model(self.optimizer, group) if model is None else (model, model)
        self._replica = Replica(
            self.optimizer, model, instance, options, self._broadcasts_initial_state
        )
        if group.size == get_world().size:
            init_implicit_group()
        has_common_buffers = instance.weights_agree and group.size > 1
        self._buffer_synchronizer = BufferSynchronizer(
            owner if has_common_buffers else None,
            self._replica.averager.reducer.name,
            self._replica.step_group.ranks,
        )

    @property
    def algorithm(self) -> Algorithm:
        """The running instance of the algorithm."""
        return self._replica.algorithm

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # GradScaler reports an overflow to a fused optimizer by setting attributes on it.
        object.__setattr__(self if name in _WRAPPER_ATTRIBUTES else self.optimizer, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self if name in _WRAPPER_ATTRIBUTES else self.optimizer, name)

    def __repr__(self) -> str:
        return f"DistributedOptimizer({self.optimizer!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickles as the plain optimizer, except when a restart moves it to new ranks."""
        return _restore, (
            self.optimizer,
            self.algorithm.group is get_world(),
            vars(self._replica.averager.options) | {"algorithm": self.algorithm.unattached_copy},
            get_algorithm_state(self.algorithm),
            list(model.buffers()) if (model := self._replica.model) is not None else [],
        )

    def _reduce_for_restart(self) -> tuple[Any, ...]:
        """Adds what only a restart needs."""
        restore, (optimizer, _, options, *state) = self.__reduce__()
        options |= {"group": self.algorithm.group}
        return restore, (optimizer, True, options, *state, type(self))

    def _prepare_scaled_step(self, scaler: GradScaler | None, is_fused: bool) -> bool:
        replica = self._replica
        if scaler is not None:
            if replica.averager.prepare_for_scaler() and not all(
                gradient is None or gradient.to_dense().isfinite().all()
                for gradient in replica.averager.averaged_gradients or ()
            ):
                mark_scaler_overflow(scaler, id(self))  # `unscale_` saw only this rank's gradients
            if not replica.algorithm.is_plain_averaging:
                replica.scaler_synchronizer.propagate_overflow(
                    replica.list_trainable_parameters(), replica.step_group
                )
            self._synchronize_buffers(is_early=True)  # the scaler may skip `step`
        return is_fused and not replica.algorithm.overrides_method("step")

    def _synchronize_buffers(self, is_early: bool = False) -> None:
        buffers, group = self._buffer_synchronizer, self._replica.step_group
        [scope] = allreduce(np.array([buffers.propose_scope()]), "max", group=group)
        buffers.synchronize_buffers(scope, group, is_early)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters. This is a collective.

        An interrupt is deferred until the update ends, so that all ranks apply it or none does.

        Args:
            closure: Recomputes the gradients and returns the loss. The loss is averaged too, so
                that a line search takes the same path on all ranks.

        Returns:
            The closure's loss, or None.

        Example:
            >>> loss.backward()
            >>> optimizer.step()
        """
        replica, interrupt_guard = self._replica, InterruptGuard()
        algorithm, fusion = replica.algorithm, FusedUpdate(self.optimizer)

        def evaluate_and_average() -> Any:
            interrupt_guard.release()
            loss = closure() if closure else None
            self.synchronize()
            with torch.no_grad():
                mean_loss = interrupt_guard.acquire_collectively(
                    lambda: allreduce(
                        () if loss is None else loss, "mean", group=replica.step_group
                    )
                )
            self._synchronize_buffers()
            fusion.select_groups()
            return None if loss is None else mean_loss

        def apply_update() -> None:
            with fusion:
                fusion.select_groups()
                self.optimizer.step()

        def prepare_update() -> None:
            scale, group = replica.averager.local_gradient_scale, replica.step_group
            buffers = self._buffer_synchronizer
            scope = BufferScope.NONE if closure else buffers.propose_scope()
            max_scope, is_disabled = require_equal_update(
                self.optimizer, scale, [scope, fusion.is_disabled], group
            )
            fusion.is_disabled = bool(is_disabled)
            buffers.synchronize_buffers(max_scope, group)

        replica.averager.hook_manager.claim_parameters()
        replica.synchronize_state()
        loss = None
        if closure and not algorithm.is_plain_averaging and algorithm.overrides_method("step"):
            with torch.enable_grad():  # the algorithm's `step` needs the gradients beforehand
                loss, closure = closure(), None
        if closure is None:
            self.synchronize()
        try:
            interrupt_guard.acquire_collectively(prepare_update)
            replica.is_update_incomplete = True
            if closure:
                with fusion:
                    loss = self.optimizer.step(evaluate_and_average)
            else:
                algorithm.step(apply_update)
            replica.record_update()
        finally:
            interrupt_guard.release()
        replica.check_weight_drift()
        return loss

    def synchronize(self) -> None:
        """Averages the gradients that `backward()` has not averaged. This is a collective.

        Those are gradients assigned to `.grad`, or accumulated in `no_sync` or over fewer passes
        than `backward_passes_per_step`. `step()` calls it, so only earlier readers need to.

        Example:
            >>> optimizer.synchronize()
            >>> torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        """
        self._replica.averager.synchronize_gradients()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Makes `backward()` accumulate this rank's gradients without averaging them, as in DDP.

        The next `backward()` outside the block, or `step()`, averages them. The number of passes
        may differ by rank.

        Returns:
            A context manager.

        Example:
            >>> with optimizer.no_sync():
            ...     for batch in batches[:-1]:
            ...         compute_loss(batch).backward()
            >>> compute_loss(batches[-1]).backward()
        """
        averager = self._replica.averager
        averager.hook_manager.claim_parameters()
        was_deferred = averager.is_averaging_deferred
        try:
            averager.is_averaging_deferred = True
            yield
        finally:
            averager.is_averaging_deferred = was_deferred

    def average_weights(self) -> None:
        """Replaces weights and floating-point buffers by their mean. This is a collective.

        Example:
            >>> optimizer.average_weights()
            >>> accuracy = evaluate(model)
        """
        self._replica.average_weights()

    def release(self) -> None:
        """Stops averaging gradients, and leaves the wrapped optimizer as a plain one.

        Example:
            >>> optimizer.release()
            >>> optimizer = optimizer.optimizer
        """
        unregister_replica(self._replica)
        del self._replica, self._buffer_synchronizer

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients, and restarts the count of backward passes."""
        optimizer, averager = self.optimizer, self._replica.averager
        averager.hook_manager.claim_parameters()
        averager.reset_accumulation()
        if set_to_none and getattr(optimizer.zero_grad, "__func__", None) is Optimizer.zero_grad:
            for parameter in list_parameters(optimizer):  # without torch's costly wrappers
                parameter.grad = None
        else:
            optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """Returns the wrapped optimizer's state, with the algorithm's, if any, as "algorithm"."""
        return self.optimizer.state_dict() | get_algorithm_state(self.algorithm)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads `state_dict`. The algorithm restarts unless it finds its state there."""
        self.optimizer.load_state_dict({k: v for k, v in state_dict.items() if k != "algorithm"})
        load_algorithm_state(self.algorithm, state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds `param_group`, and broadcasts its parameters. This is a collective."""
        self.algorithm.finish_background_task()
        self.optimizer.add_param_group(param_group)
        added = {f"new parameter {i}": p for i, p in enumerate(self.param_groups[-1]["params"])}
        broadcast_parameters(added, self.algorithm.group.ranks[0], group=self.algorithm.group)


def _unwrap_optimizer(optimizer: object, model: object) -> Optimizer:
    """Returns the plain optimizer, after checking the types of both arguments."""
    if not isinstance(optimizer, Optimizer) or not isinstance(model, torch.nn.Module | None):
        raise TypeError(
            "optimizer must be a torch.optim.Optimizer and model a torch.nn.Module or None, got "
            f"{type(optimizer).__name__} and {type(model).__name__}"
        )
    return optimizer.optimizer if isinstance(optimizer, DistributedOptimizer) else optimizer


def _restore(
    optimizer: Optimizer,
    spanned_world: bool,
    options: dict[str, Any],
    progress: dict[str, Any],
    buffers: list[torch.Tensor],
    wrapper_class: type[DistributedOptimizer] = DistributedOptimizer,
) -> Optimizer:
    """Unpickles a `DistributedOptimizer`. Users' pickles fix its name and parameter order.

    `buffers` replaces the model, which may not be picklable. The optimizer holds the rest of it.
    """
    if spanned_world and pickling.is_restoring_world.get():
        buffer_container = torch.nn.Module()
        for index, buffer in enumerate(buffers):
            buffer_container.register_buffer(str(index), buffer)
        wrapper = object.__new__(wrapper_class)
        vars(wrapper)["_broadcasts_initial_state"] = False  # each rank may have its own state
        DistributedOptimizer.__init__(wrapper, optimizer, buffer_container, **options)
        load_algorithm_state(wrapper.algorithm, progress)
        wrapper._replica.was_broadcast = wrapper_class._broadcasts_initial_state
        return wrapper
    return optimizer
