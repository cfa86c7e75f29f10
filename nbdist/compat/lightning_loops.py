"""Hooks on private methods of a Trainer's loops, where Lightning has no public hook.

A callback does not suffice: it cannot run around another callback, nor replace a loader. Each hook
lasts for one `fit`, `validate`, `test` or `predict`.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import cache, partial
from typing import Any, Protocol

from lightning.fabric.utilities.types import _Stateful
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loops import evaluation_loop, prediction_loop, training_epoch_loop
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.data import _is_dataloader_shuffled
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from nbdist.system.method_hooks import wrap_attribute

BEFORE_SETUP_BARRIER = "pre_setup"
"""The name of the barrier between `prepare_data` and `setup`."""


class LoopListener(Protocol):
    """What the hooks call."""

    def create_loaders(self, stage: RunningStage) -> AbstractContextManager[None]:
        """Surrounds a `*_dataloader` hook."""

    def prepare_loader(self, loader: Any, stage: RunningStage) -> Iterable[Any]:
        """Replaces Lightning's injection of a DistributedSampler."""

    def needs_distributed_sampler(self, loader: Any, stage: RunningStage) -> bool:
        """Called instead for a loader whose state Lightning saves, or that a step iterates."""

    def is_any_rank_terminated(self, has_received_sigterm: bool) -> bool:
        """Replaces a slower broadcast before each training step, which also hides any error."""

    def run_step(self, step: Callable[..., None], /, *args: Any) -> None:
        """Calls `step(*args)`, which is a step of any loop with its hooks."""

    def begin_batch(self, batch: Any) -> None:
        """Receives a step's batch as its loaders yielded it."""

    def get_batch_index(self, local_index: int) -> int:
        """The `batch_idx` for a validation, test or prediction step."""

    def end_batch(self) -> None:
        """Precedes Lightning's reading of a step's metrics."""

    def end_epoch(self) -> AbstractContextManager[None]:
        """Surrounds the hooks that end an epoch of any loop."""

    def synchronize_metrics(self) -> None:
        """Precedes each point at which all ranks read `callback_metrics` or an epoch's metrics."""


def install_loop_hooks(hooks: ExitStack, trainer: Any, listener: LoopListener) -> None:
    """Connects `listener` to `trainer`, until `hooks` closes."""

    def surround_method(owner: Any, name: str, create_context: Callable[[], Any]) -> None:
        def call_in_context(original: Any, *args: Any, **kwargs: Any) -> Any:
            with create_context():
                return original(*args, **kwargs)

        wrap_attribute(owner, name, call_in_context, hooks)

    def synchronize_first(original: Any, *args: Any, **kwargs: Any) -> Any:
        listener.synchronize_metrics()
        return original(*args, **kwargs)

    def convert_input(original: Any, batch: Any) -> Any:
        listener.begin_batch(batch)
        return original(batch)

    def check_sigterm(_original: Any) -> None:
        if listener.is_any_rank_terminated(trainer.received_sigterm):
            raise SIGTERMException

    def end_batch(original: Any) -> None:
        listener.end_batch()
        original()

    def build_step_arguments(original: Any, hook_kwargs: Any, name: str) -> Any:
        index = listener.get_batch_index(hook_kwargs["batch_idx"])
        return original(hook_kwargs | {"batch_idx": index}, name)

    def prepare_loader(original: Any, loader: Any, shuffle: bool, mode: RunningStage) -> Any:
        is_resumable = mode == RunningStage.TRAINING and isinstance(loader, _Stateful)
        if not (is_resumable or takes_iterator(trainer, mode)):
            return listener.prepare_loader(loader, mode)
        if listener.needs_distributed_sampler(loader, mode):
            return original(loader, _is_dataloader_shuffled(loader), mode)
        return loader

    _cache_step_signatures(hooks)
    fit_loop, predict_loop = trainer.fit_loop, trainer.predict_loop
    evaluation_loops = fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop
    wrap_attribute(trainer._data_connector, "_prepare_dataloader", prepare_loader, hooks)
    wrap_attribute(trainer.precision_plugin, "convert_input", convert_input, hooks)
    stages = {fit_loop: RunningStage.TRAINING, predict_loop: RunningStage.PREDICTING}
    for loop, stage in (stages | {loop: loop._stage for loop in evaluation_loops}).items():
        surround_method(loop._data_source, "dataloader", partial(listener.create_loaders, stage))
    wrap_attribute(fit_loop.epoch_loop, "_broadcast_sigterm_tensor", check_sigterm, hooks)
    wrap_attribute(fit_loop.epoch_loop, "advance", listener.run_step, hooks)
    surround_method(fit_loop, "on_advance_end", listener.end_epoch)
    wrap_attribute(predict_loop, "_predict_step", listener.run_step, hooks)
    for loop in evaluation_loops:
        wrap_attribute(loop, "_evaluation_step", listener.run_step, hooks)
    for loop in predict_loop, *evaluation_loops:
        surround_method(loop, "on_run_end", listener.end_epoch)
        wrap_attribute(loop, "_build_step_args_from_hook_kwargs", build_step_arguments, hooks)

    wrap_attribute(trainer._logger_connector, "on_batch_end", end_batch, hooks)
    for name in "epoch_end_reached", "on_epoch_end":
        wrap_attribute(trainer._logger_connector, name, synchronize_first, hooks)
    wrap_attribute(fit_loop.epoch_loop, "_get_monitor_value", synchronize_first, hooks)
    for callback in trainer.callbacks:
        if isinstance(callback, ModelCheckpoint):
            wrap_attribute(callback, "_monitor_candidates", synchronize_first, hooks)
        elif isinstance(callback, EarlyStopping):
            wrap_attribute(callback, "_run_early_stopping_check", synchronize_first, hooks)


def _cache_step_signatures(hooks: ExitStack) -> None:
    """Lightning inspects the step's signature for each batch, which costs more than our hooks."""

    @cache
    def inspect_once(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    for module in training_epoch_loop, evaluation_loop, prediction_loop:
        wrap_attribute(module, "is_param_in_hook_signature", inspect_once, hooks)


def takes_iterator(trainer: Any, stage: RunningStage) -> bool:
    """Whether the step fetches its own batches, so that no hook sees them."""
    prefix = {"train": "training", "val": "validation"}.get(
        name := str(stage.dataloader_prefix), name
    )
    step = getattr(trainer.lightning_module, f"{prefix}_step")
    return is_param_in_hook_signature(step, "dataloader_iter", explicit=True)


def uses_distributed_sampler(trainer: Any) -> bool:
    """The Trainer's `use_distributed_sampler`, which is public only as a constructor argument."""
    return bool(trainer._accelerator_connector.use_distributed_sampler)


def install_prediction_hooks(
    hooks: ExitStack,
    trainer: Any,
    get_indices: Callable[[], Any],
    merge_batches: Callable[[list[list[Any]]], list[list[Any]]],
) -> None:
    """Supplies prediction writers' `batch_indices`, and replaces an epoch's results.

    Args:
        get_indices: Returns the indices of the current batch's samples, or None if unknown.
        merge_batches: Maps a list per loader, with an item per batch, to another such.
    """
    loop = trainer.predict_loop

    def get_batch_indices(original: Any, loader: Any) -> Any:
        if (indices := get_indices()) is None:
            return original(loader)
        return _AnyIndex(indices)

    def end_epoch(original: Any) -> Any:
        loop._predictions = merge_batches(loop._predictions)
        loop.epoch_batch_indices = merge_batches(loop.epoch_batch_indices)
        return original()

    wrap_attribute(loop, "_get_batch_indices", get_batch_indices, hooks)
    wrap_attribute(loop, "_on_predict_epoch_end", end_epoch, hooks)


class _AnyIndex:
    """Stands for the list of all batches' indices, of which Lightning reads only the current."""

    def __init__(self, indices: Any) -> None:
        self._indices = indices

    def __getitem__(self, batch_index: int) -> Any:
        return self._indices


def disable_sampler_injection(hooks: ExitStack, trainer: Any) -> None:
    """Even on one rank, Lightning would inject a sampler that shuffles every training loader."""
    wrap_attribute(
        trainer._data_connector, "_requires_distributed_sampler", lambda *_: False, hooks
    )
