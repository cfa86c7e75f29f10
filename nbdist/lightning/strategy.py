"""Lightning's DDP strategy, with DistributedOptimizer instead of DistributedDataParallel."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.trainer.states import TrainerFn
from torch.optim import Optimizer

from nbdist.cluster import Cluster
from nbdist.collectives import allreduce
from nbdist.collectives.replicas import synchronize_replica, unregister_replica
from nbdist.collectives.world import get_world
from nbdist.compat.lightning import (
    install_metrics_hook,
    is_accumulating_gradients,
    patch_accelerator_connector,
    suspend_layer_sync,
)
from nbdist.compat.lightning_loops import BEFORE_SETUP_BARRIER, disable_sampler_injection
from nbdist.system.accelerator import count_devices, is_accelerator
from nbdist.torch import DistributedOptimizer, SyncBatchNorm, broadcast_parameters, init
from nbdist.torch.algorithms.checkpointing import get_algorithm_state, load_algorithm_state
from nbdist.torch.devices import get_cluster_local_rank
from nbdist.torch.recovery.optimizers import register_scaler
from nbdist.torch.state import require_equal_across_ranks

from .coordinator import LoopCoordinator
from .environment import NbdistEnvironment, is_rank
from .launcher import Launcher
from .metrics import log_metrics
from .optimizer_state import transfer_optimizer_state, transfer_scheduler_state
from .random_state import separate_random_states
from .replica import TrainerReplica

STRATEGY_NAME = "nbdist"


class NbdistStrategy(DDPStrategy):
    """Runs a Lightning `Trainer` on nbdist's ranks. `strategy="nbdist"` uses its defaults.

    On a rank, the trainer runs in that process. Elsewhere it is sent to the cluster, and rank 0's
    weights, optimizers and counters are copied back afterwards.

    Args:
        cluster: The cluster to run on. Defaults to the current one, which is started if needed.
        **options: Passed to `nbdist.torch.DistributedOptimizer`, for example `algorithm`.

    Example:
        trainer = lightning.Trainer(strategy=NbdistStrategy(algorithm="bytegrad"))
        trainer.fit(model, loader)
    """

    strategy_name = STRATEGY_NAME

    def __init__(self, cluster: Cluster | None = None, **options: Any) -> None:
        super().__init__(
            cluster_environment=NbdistEnvironment(), process_group_backend=STRATEGY_NAME
        )
        self.cluster = cluster
        self.coordinator: LoopCoordinator | None = None
        """That of the current or last job in this process, if it has several ranks."""
        self.progress: list[dict[str, Any]] = []
        """The state of each optimizer's algorithm, kept between calls of `fit`."""
        self.replica: TrainerReplica | None = None
        """That of the current or last job in this process, from the end of its setup."""
        self._hooks = ExitStack()
        self._options = options
        self._wrappers: dict[Optimizer, DistributedOptimizer] = {}

    def __getstate__(self) -> dict[str, Any]:
        local_state = dict.fromkeys(["cluster", "coordinator", "replica"])
        return super().__getstate__() | local_state | {"_hooks": ExitStack(), "_wrappers": {}}

    @property
    def num_processes(self) -> int:
        return self.world_size

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        """Lightning's would multiply by `num_nodes`."""
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    @property
    def root_device(self) -> torch.device:
        devices = self.parallel_devices or [torch.device("cpu")]
        index = get_cluster_local_rank() if is_rank() else 0
        is_default = len(devices) == 1 and is_accelerator(devices[0]) and not devices[0].index
        if is_default and is_rank():
            return torch.device(devices[0].type, index % max(1, count_devices()))
        return devices[index % len(devices)]

    @property
    def launcher(self) -> Launcher:
        """Overrides the subprocess launcher that DDPStrategy configures."""
        return Launcher()

    def setup_distributed(self) -> None:
        self._hooks.close()  # an error in `on_exception` skips `teardown`
        self.set_world_ranks()
        is_available = self.accelerator and self.accelerator.is_available()
        require_equal_across_ranks(
            [self.root_device.type if is_available else "none"], "device types", get_world()
        )
        init()
        # The job that failed may be the current one, if it has caught the exception.
        if allreduce(bool(self.replica and self.replica.has_failed), "max"):
            synchronize_replica(self.replica, get_world())
        self.discard_replica()
        if self.world_size > 1 and self.lightning_module is not None:
            separate_random_states()
            self.coordinator = LoopCoordinator(self._hooks, self.lightning_module.trainer)
        elif self.lightning_module is not None:
            disable_sampler_injection(self._hooks, self.lightning_module.trainer)

    def discard_replica(self) -> None:
        """Excludes the trainer from recovery, until its next job."""
        if self.replica:
            unregister_replica(self.replica)
        self.replica = None

    def barrier(self, name: str | None = None) -> None:
        """From `setup` until the loaders exist, the ranks draw equal splits and weights."""
        super().barrier(name)
        if name == BEFORE_SETUP_BARRIER and self.coordinator:
            self.coordinator.random_sharing.start_sharing()

    def on_exception(self, exception: BaseException) -> None:
        if self.replica:
            self.replica.has_failed = True

    def setup(self, trainer: Trainer) -> None:
        with suspend_layer_sync(self) as sync_batchnorm:
            if sync_batchnorm and self.model is not None and trainer.state.fn == TrainerFn.FITTING:
                SyncBatchNorm.convert_sync_batchnorm(self.model)
            super().setup(trainer)
        install_metrics_hook(self._hooks, trainer, log_metrics)
        self.replica = TrainerReplica(trainer)

    def configure_ddp(self) -> None:
        """Leaves the model unwrapped, since DistributedOptimizer averages the gradients."""

    def setup_optimizers(self, trainer: Trainer) -> None:
        old_optimizers, old_scheduler_configs = self.optimizers, self.lr_scheduler_configs
        super().setup_optimizers(trainer)
        resumed_optimizers = transfer_optimizer_state(old_optimizers, self.optimizers)
        transfer_scheduler_state(
            old_scheduler_configs, self.lr_scheduler_configs, resumed_optimizers
        )
        options: dict[str, Any] = {
            "backward_passes_per_step": trainer.accumulate_grad_batches
        } | self._options
        self._wrappers = {
            optimizer: DistributedOptimizer(optimizer, self.model, **options)
            for optimizer in self.optimizers
            if optimizer.param_groups  # empty in Lightning's placeholder optimizer
        }
        if scaler := getattr(self.precision_plugin, "scaler", None):
            for wrapper in self._wrappers.values():  # a rank may fail before its first `unscale_`
                register_scaler(scaler, wrapper)
        for optimizer, progress in zip(self.optimizers, self.progress, strict=False):
            if optimizer in resumed_optimizers:
                load_algorithm_state(self._wrappers[optimizer].algorithm, progress)

    def backward(self, closure_loss: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Weights the loss by this rank's sample count, which may be lower in a last batch."""
        if self.coordinator and (weight := self.coordinator.get_loss_weight()) != 1:
            closure_loss = closure_loss * weight
        return super().backward(closure_loss, *args, **kwargs)

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        """Finishes averaging before Lightning clips the gradients.

        This includes an epoch's last step, which may have fewer than `accumulate_grad_batches`.
        """
        module = self.lightning_module
        if (
            module
            and module.automatic_optimization
            and not is_accumulating_gradients(module.trainer)
        ):
            for wrapper in self._wrappers.values():
                wrapper.synchronize()

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        return super().optimizer_step(
            self._wrappers.get(optimizer, optimizer), closure, *args, **kwargs
        )

    def on_validation_start(self) -> None:
        """Synchronizes the replicas, so all ranks validate the model that a checkpoint saves."""
        self._average_weights()
        if self.lightning_module:
            broadcast_parameters(dict(self.lightning_module.named_buffers()))

    def on_train_end(self) -> None:
        self._average_weights()

    def _average_weights(self) -> None:
        for wrapper in self._wrappers.values():
            if not wrapper.algorithm.weights_agree:
                wrapper.average_weights()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        progress = dict(zip(self.optimizers, self.progress, strict=False)).get(optimizer, {})
        return progress | super().optimizer_state(self._wrappers.get(optimizer, optimizer))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            self._wrappers.get(optimizer, optimizer).load_state_dict(state)

    def teardown(self) -> None:
        self._hooks.close()
        if self._wrappers:
            self.progress = [
                get_algorithm_state(wrapper.algorithm) for wrapper in self._wrappers.values()
            ]
        for wrapper in self._wrappers.values():
            wrapper.release()
        self._wrappers = {}
        super().teardown()


def _is_nbdist_strategy(strategy: object) -> bool:
    return str(strategy).lower() == STRATEGY_NAME or isinstance(strategy, NbdistStrategy)


StrategyRegistry.register(
    STRATEGY_NAME, NbdistStrategy, "Training on nbdist's ranks", override=True
)
patch_accelerator_connector(_is_nbdist_strategy, NbdistEnvironment, is_rank)
if is_rank():
    # Lightning read the rank for `rank_zero_only` at import, and ignores MPI's variables.
    NbdistStrategy().set_world_ranks()
