"""Gives `predict` and prediction writers all ranks' results, in the order of one process."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from operator import itemgetter
from typing import Any

from lightning.pytorch.callbacks import BasePredictionWriter

from nbdist.collectives import allgather_object, rank
from nbdist.compat.lightning_loops import install_prediction_hooks
from nbdist.system.method_hooks import wrap_attribute

from .bytecode import calls_collective
from .sharding import BatchShare


class PredictionMerger:
    """Hooks into the prediction loop of `trainer`, until `hooks` closes.

    Only rank 0 runs a writer, so that no rank overwrites another's file. One that calls a
    collective runs on all ranks.
    """

    def __init__(self, hooks: ExitStack, trainer: Any) -> None:
        self._shares: defaultdict[int, list[BatchShare]] = defaultdict(list)
        """Each loader's batches so far."""
        self._current_share: BatchShare | None = None
        install_prediction_hooks(hooks, trainer, self._get_indices, self._merge_batches)
        for callback in trainer.callbacks:
            if isinstance(callback, BasePredictionWriter):
                for name, wrapper in (
                    ("write_on_batch_end", self._write_batches),
                    ("write_on_epoch_end", _write_on_rank_zero),
                ):
                    if not calls_collective(callback, [name]):
                        wrap_attribute(callback, name, wrapper, hooks)

    def record_batch(self, loader_index: int, share: BatchShare) -> None:
        self._current_share = share
        self._shares[loader_index].append(share)

    def _get_indices(self) -> Any:
        return self._current_share and self._current_share.indices

    def _merge_batches(self, items_by_loader: list[list[Any]]) -> list[list[Any]]:
        return [self._merge_loader(items, index) for index, items in enumerate(items_by_loader)]

    def _merge_loader(self, items: list[Any], loader_index: int) -> list[Any]:
        if loader_index not in self._shares:  # Lightning has sharded this loader
            return items
        own_items = [
            (share.batch_index, item)
            for share, item in zip(self._shares[loader_index], items, strict=False)
            if share.sample_count
        ]
        all_items = [pair for pairs in allgather_object(own_items) for pair in pairs]
        return [item for _, item in sorted(all_items, key=itemgetter(0))]

    def _write_batches(
        self, write: Callable[..., None], trainer: Any, model: Any, *args: Any
    ) -> None:
        if not (share := self._current_share):
            write(trainer, model, *args)
            return
        prediction, indices, batch, _, loader_index = args
        arguments = prediction, indices, batch, share.batch_index, loader_index
        for rank_arguments in allgather_object(arguments if share.sample_count else None):
            if rank_arguments and rank() == 0:
                write(trainer, model, *rank_arguments)


def _write_on_rank_zero(write: Callable[..., None], *args: Any) -> None:
    if rank() == 0:
        write(*args)
