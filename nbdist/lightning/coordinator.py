"""Makes the ranks' loops act as one trainer's: connects loaders, metrics and outputs to them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from lightning.pytorch.trainer.states import RunningStage, TrainerFn

from nbdist.collectives import allreduce
from nbdist.collectives.world import get_world
from nbdist.compat.lightning_loops import (
    install_loop_hooks,
    takes_iterator,
    uses_distributed_sampler,
)
from nbdist.compat.lightning_results import install_log_hook
from nbdist.errors import NbdistError
from nbdist.torch.padding import current_step
from nbdist.torch.partitions import check_partitions

from .accumulators import AccumulatorMerger
from .attributes import list_owners
from .bytecode import calls_collective
from .loaders import ShardedLoader, needs_distributed_sampler, shard_loader
from .metrics import LogCall, MetricReducer, discard_metric_updates
from .outputs import OutputMerger
from .predictions import PredictionMerger
from .random_state import RandomStateSharing
from .sharding import BatchShare

_HOOK_PREFIXES = {
    RunningStage.TRAINING: "train",
    RunningStage.TESTING: "test",
    RunningStage.PREDICTING: "predict",
}


class _LoopState:
    """The state of the training loop, or of the evaluation or prediction loop."""

    def __init__(self, trainer: Any, owners: list[object], is_training: bool) -> None:
        self.metrics = MetricReducer(trainer, is_training)
        self.outputs = OutputMerger(owners, is_training)
        self.accumulators: AccumulatorMerger | None = None
        self.sample_count = 0
        """This rank's samples in the current epoch."""
        self.are_outputs_complete = False


class LoopCoordinator:
    """The `LoopListener` of one `fit`, `validate`, `test` or `predict` on several ranks.

    It is connected to `trainer` until `hooks` closes.
    """

    def __init__(self, hooks: ExitStack, trainer: Any) -> None:
        self.random_sharing = RandomStateSharing()
        self._shares: list[BatchShare] = []
        """Those of the current step's batches, of which combined loaders yield several."""
        self._trainer = trainer
        self._owners = list_owners(trainer)
        self._training = _LoopState(trainer, self._owners, is_training=True)
        self._evaluation = _LoopState(trainer, self._owners, is_training=False)
        self._loaders: dict[RunningStage, list[Any]] = {}
        self._is_in_step = False
        self._recording_loop: _LoopState | None = None
        """The loop of the current step, once that has its batch."""
        self._padding_contexts = ExitStack()
        self._iterator_stages: set[RunningStage] = set()
        """Those whose steps fetch their own batches."""
        self._has_synchronized_log = False
        self._collective_steps = {
            prefix
            for prefix in ("validation", "test", "predict")
            if calls_collective(self._owners[0], [f"{prefix}_step"])
        }
        hooks.callback(self.random_sharing.stop_sharing)
        self._predictions = PredictionMerger(hooks, trainer)
        install_loop_hooks(hooks, trainer, self)
        install_log_hook(hooks, trainer, self._record_log)

    def complete_outputs(self) -> None:
        """Leaves all ranks' items in the collected lists, before they return to the kernel."""
        for loop in self._training, self._evaluation:
            loop.outputs.complete_lists(set())

    def get_loss_weight(self) -> float:
        """The factor for the current batch's loss, unless `reduce_loss` has weighted it."""
        if current_step.has_reduced_loss or not self._shares:
            return 1
        weight, *other_weights = {share.loss_weight for share in self._shares}
        if other_weights:
            raise NbdistError(
                "the last batch of one of several training loaders does not divide evenly among "
                "the ranks, so its samples would be weighted wrongly. Pass drop_last=True to each "
                "DataLoader."
            )
        return weight

    @property
    def _loop(self) -> _LoopState:
        return self._training if self._stage is RunningStage.TRAINING else self._evaluation

    @property
    def _hook_prefix(self) -> str:
        return _HOOK_PREFIXES.get(self._trainer.state.stage, "validation")

    @contextmanager
    def create_loaders(self, stage: RunningStage) -> Iterator[None]:
        self.random_sharing.start_sharing()
        yield
        self.random_sharing.stop_sharing()
        self._loaders.pop(stage, None)

    @property
    def _stage(self) -> RunningStage:
        stage: RunningStage = self._trainer.state.stage
        return RunningStage.VALIDATING if stage is RunningStage.SANITY_CHECKING else stage

    def prepare_loader(self, loader: Any, stage: RunningStage) -> Iterable[Any]:
        sharded = shard_loader(loader, stage, uses_distributed_sampler(self._trainer))
        self._loaders.setdefault(stage, []).append(sharded)
        return sharded

    def needs_distributed_sampler(self, loader: Any, stage: RunningStage) -> bool:
        if takes_iterator(self._trainer, stage):
            self._iterator_stages.add(stage)
        return needs_distributed_sampler(loader, stage, uses_distributed_sampler(self._trainer))

    def is_any_rank_terminated(self, has_received_sigterm: bool) -> bool:
        return bool(allreduce(np.array([has_received_sigterm], np.int32), "max", inplace=True)[0])

    def run_step(self, step: Callable[..., None], /, *args: Any) -> None:
        self._is_in_step, current_step.has_reduced_loss = True, False
        try:
            if self._iterator_stages and self._stage in self._iterator_stages:
                self.begin_batch(None)
            step(*args)
            if current_step.is_padding:
                self._padding_contexts.close()
            if self._recording_loop:
                self._recording_loop.outputs.end_step(current_step.is_padding)
        finally:  # StopIteration ends an epoch early
            self._is_in_step, self._recording_loop, self._shares = False, None, []
            current_step.is_padding = False

    def begin_batch(self, batch: Any) -> None:
        if not self._is_in_step:
            return
        loop, shares = self._loop, self._find_shares(batch)
        self._shares = list(shares.values())
        sample_counts = [share.sample_count for share in self._shares] or [1]
        if 0 in sample_counts and any(sample_counts):
            raise NbdistError(
                "one of several combined loaders has no sample left for this rank while another "
                "has, so samples would count twice. "
                + (
                    "Pass drop_last=True to each DataLoader."
                    if loop is self._training
                    else 'Use CombinedLoader(..., mode="sequential").'
                )
            )
        loop.sample_count += sample_counts[0]
        if loop is self._evaluation:
            if self._stage is RunningStage.PREDICTING:
                for loader_index, share in shares.items():
                    self._predictions.record_batch(loader_index, share)
            if not loop.accumulators:
                prefix = self._hook_prefix
                names = f"on_{prefix}_batch_start", f"{prefix}_step", f"on_{prefix}_batch_end"
                loop.accumulators = AccumulatorMerger(self._owners, names)
        self._recording_loop = loop
        loop.outputs.begin_step()
        if not sample_counts[0]:
            current_step.is_padding = True
            self._padding_contexts = contexts = ExitStack()
            contexts.enter_context(discard_metric_updates(self._owners))
            if loop.accumulators:
                contexts.enter_context(loop.accumulators.discard_changes())

    def _find_shares(self, batch: Any) -> dict[int, BatchShare]:
        """The shares of `batch`, or of the batches that it combines, by their loader's index."""
        shares = {
            index: share
            for index, loader in enumerate(self._loaders.get(self._stage, ()))
            if isinstance(loader, ShardedLoader) and (share := loader.pop_share(batch))
        }
        if not shares and isinstance(batch, list | tuple | Mapping):
            for part in batch.values() if isinstance(batch, Mapping) else batch:
                shares |= self._find_shares(part)
        return shares

    def get_batch_index(self, local_index: int) -> int:
        """A step that calls collectives must take the same branches on all ranks."""
        if not self._shares or (
            self._collective_steps and self._hook_prefix in self._collective_steps
        ):
            return local_index
        return self._shares[0].batch_index

    @contextmanager
    def end_epoch(self) -> Iterator[None]:
        check_partitions(get_world())  # evaluation has no optimizer step that would do so
        loop, prefix = self._loop, self._hook_prefix
        hook_names = [f"on_{prefix}_epoch_end"] + [f"on_{prefix}_end"] * (loop is self._evaluation)
        excluded = {
            i for i, owner in enumerate(self._owners) if calls_collective(owner, hook_names)
        }
        loop.are_outputs_complete = bool(loop.outputs.gather_items() - excluded)
        if loop.accumulators:
            loop.are_outputs_complete |= loop.accumulators.merge_values(excluded)
        loop.outputs.complete_lists(excluded)
        try:
            yield
        finally:
            loop.outputs.restore_lists()
        loop.metrics.calls.clear()
        loop.accumulators, loop.sample_count, loop.are_outputs_complete = None, 0, False

    def end_batch(self) -> None:
        if self._has_synchronized_log:
            self.synchronize_metrics()

    def synchronize_metrics(self) -> None:
        self._has_synchronized_log = False
        if self._trainer.interrupted:  # as in `on_exception`, when the peers may be elsewhere
            return
        if self._trainer.state.fn == TrainerFn.FITTING:  # validation's callbacks see these too
            self._training.metrics.synchronize_metrics()
        if not self._trainer.training:
            self._evaluation.metrics.synchronize_metrics()

    def _record_log(self, key: str, sync_dist: bool, on_step: bool) -> bool:
        loop, is_in_step = self._recording_loop or self._loop, self._is_in_step
        step_sample_count = self._shares[0].sample_count if self._shares else 1
        self._has_synchronized_log |= sync_dist and on_step and loop is self._training
        loop.metrics.calls[key] = LogCall(
            sample_count=step_sample_count if is_in_step else loop.sample_count,
            is_in_step=is_in_step,
            is_expected_equal=not (is_in_step or sync_dist or loop is self._training),
            is_partial=is_in_step or (sync_dist and not loop.are_outputs_complete),
        )
        return step_sample_count > 0
