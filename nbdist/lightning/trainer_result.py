"""The state that a job on the cluster returns to the kernel's trainer and model."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, Self

from lightning.pytorch.loggers import CometLogger, Logger
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.optim import Optimizer

from nbdist.compat.lightning import get_progress_attributes, set_progress_attributes

from .attribute_state import AttributeState
from .model_state import ModelState, get_modules_by_path
from .random_state import RandomState


class InitialState:
    """The submodules and attributes that a rank's model and callbacks have before the job."""

    def __init__(self, trainer: Any) -> None:
        owners = [trainer.lightning_module, *trainer.callbacks]
        self.modules = get_modules_by_path(trainer.lightning_module)
        self._attributes = {id(owner): vars(owner).copy() for owner in owners}

    def capture_attributes(self, owner: object) -> AttributeState:
        return AttributeState.capture_state(owner, self._attributes.get(id(owner), {}))


@dataclass
class TrainerResult:
    """Rank 0's trainer and model after a job.

    It is pickled as one object, so `optimizers` refer to the same tensors as `model_state`.
    """

    model_state: ModelState
    model_attributes: AttributeState
    optimizers: list[Optimizer]
    scheduler_configs: list[LRSchedulerConfig]
    attributes: dict[str, dict[str, Any]]
    """Attributes by name, keyed by their owner's attribute path from the trainer."""
    callback_states: dict[tuple[str, int], tuple[AttributeState, dict[str, Any]]]
    """Each callback's plain attributes and `state_dict`, keyed as by `_get_callbacks_by_key`."""
    loggers: list[Logger | None]
    """None for a CometLogger: it would lose its experiment key, which the kernel's still has."""
    precision_state: dict[str, Any]
    random_state: RandomState

    @classmethod
    def capture_state(cls, trainer: Any, initial: InitialState) -> Self:
        """Runs on rank 0."""
        model = trainer.lightning_module
        return cls(
            model_state=ModelState.capture_state(model, initial.modules),
            model_attributes=initial.capture_attributes(model),
            optimizers=trainer.optimizers,
            scheduler_configs=trainer.lr_scheduler_configs,
            attributes={
                **get_progress_attributes(trainer),
                "strategy": {"progress": trainer.strategy.progress},
                "state": vars(trainer.state),
            },
            callback_states={
                key: (initial.capture_attributes(callback), callback.state_dict())
                for key, callback in _get_callbacks_by_key(trainer).items()
            },
            loggers=[
                None if isinstance(logger, CometLogger) else logger for logger in trainer.loggers
            ],
            precision_state=trainer.precision_plugin.state_dict(),
            random_state=RandomState.capture_state(),
        )

    def restore_state(self, trainer: Any) -> None:
        """Runs in the kernel, and updates `trainer` and its model in place."""
        kernel_tensors = self.model_state.restore_state(trainer.lightning_module)
        self.model_attributes.restore_state(trainer.lightning_module)
        self.random_state.restore_state()
        for optimizer in self.optimizers:
            _replace_parameters(optimizer, kernel_tensors)
        trainer.strategy.optimizers = self.optimizers
        trainer.strategy.lr_scheduler_configs = self.scheduler_configs
        set_progress_attributes(trainer, self.attributes)
        for key, callback in _get_callbacks_by_key(trainer).items():
            if key in self.callback_states:
                attribute_state, state = self.callback_states[key]
                attribute_state.restore_state(callback)
                if state:
                    callback.load_state_dict(state)
        for kernel_logger, rank_logger in zip(trainer.loggers, self.loggers, strict=True):
            if rank_logger:
                vars(kernel_logger).update(vars(rank_logger))
        if self.precision_state:
            trainer.precision_plugin.load_state_dict(self.precision_state)


def _replace_parameters(optimizer: Optimizer, replacements: dict[Tensor, Tensor]) -> None:
    for group in optimizer.param_groups:
        group["params"][:] = [replacements.get(p, p) for p in group["params"]]
    for parameter in list(optimizer.state):
        optimizer.state[replacements.get(parameter, parameter)] = optimizer.state.pop(parameter)


def _get_callbacks_by_key(trainer: Any) -> dict[tuple[str, int], Any]:
    """Callbacks of one class may share a `state_key`, so the key also counts its occurrences."""
    counters: defaultdict[str, Iterator[int]] = defaultdict(count)
    callbacks = {}
    for callback in trainer.callbacks:
        # Pickling a local class by value shortens its qualified name.
        key = callback.state_key.replace(type(callback).__qualname__, type(callback).__name__)
        callbacks[key, next(counters[key])] = callback
    return callbacks
