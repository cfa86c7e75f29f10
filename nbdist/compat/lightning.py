"""Lightning's private names, and the patches of its accelerator and logger connectors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.loggers import CometLogger
from lightning.pytorch.loops.progress import _BaseProgress
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.strategies.launchers.launcher import _Launcher
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector

from nbdist.system.method_hooks import wrap_attribute

BaseLauncher = _Launcher
"""The type of `Strategy.launcher`, which Lightning does not export."""

_LOOP_PATHS = (
    "fit_loop",
    "fit_loop.epoch_loop",
    "fit_loop.epoch_loop.val_loop",
    "fit_loop.epoch_loop.automatic_optimization",
    "fit_loop.epoch_loop.manual_optimization",
    "validate_loop",
    "test_loop",
    "predict_loop",
)
_GPU_NAMES = ("gpu", "cuda")
_METRIC_ATTRIBUTES = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


def patch_accelerator_connector(
    matches_strategy: Callable[[object], bool],
    create_environment: Callable[[], ClusterEnvironment],
    is_rank: Callable[[], bool],
) -> None:
    """Changes every Trainer whose `strategy` argument satisfies `matches_strategy`.

    Lightning resolves these before it consults the strategy, so no strategy hook can change them:

    - The cluster environment is `create_environment()`. Lightning's detection initializes MPI.
    - `devices="auto"` means one device per rank, instead of all GPUs of the host.
    - Unless `is_rank()`, GPUs that this process lacks are left to `resolve_accelerator_again`.
    """

    def initialize_connector(original: Any, connector: Any, **options: Any) -> None:
        connector._nbdist_options = options
        if (
            matches_strategy(options.get("strategy"))
            and options.get("accelerator") in _GPU_NAMES
            and not (is_rank() or CUDAAccelerator.is_available())
        ):
            devices = options.get("devices", "auto")
            is_count = str(devices).strip().isdigit()
            options = options | {"accelerator": "cpu", "devices": devices if is_count else "auto"}
        original(connector, **options)

    def choose_environment(original: Any, connector: Any) -> Any:
        if matches_strategy(connector._strategy_flag):
            return create_environment()
        return original(connector)

    def resolve_devices(original: Any, connector: Any) -> None:
        if matches_strategy(connector._strategy_flag) and connector._devices_flag == "auto":
            connector._devices_flag = 1
        original(connector)

    wrap_attribute(_AcceleratorConnector, "__init__", initialize_connector)
    wrap_attribute(
        _AcceleratorConnector, "_choose_and_init_cluster_environment", choose_environment
    )
    wrap_attribute(_AcceleratorConnector, "_set_devices_flag_if_auto_passed", resolve_devices)


def resolve_accelerator_again(trainer: Any) -> None:
    """Chooses the accelerator, devices and precision for this process, as Trainer() would.

    It also sets torch's flags for `deterministic` and `benchmark` here.
    """
    connector, strategy = trainer._accelerator_connector, trainer.strategy
    options = connector._nbdist_options | {"strategy": strategy.strategy_name}
    resolved = _AcceleratorConnector(**options).strategy
    precision_state = strategy.precision_plugin.state_dict()
    connector.accelerator = strategy.accelerator = resolved.accelerator
    connector.precision_plugin = strategy.precision_plugin = resolved.precision_plugin
    strategy.parallel_devices = resolved.parallel_devices
    if precision_state:
        strategy.precision_plugin.load_state_dict(precision_state)


def require_requested_accelerator(trainer: Any) -> None:
    """Raises if the job stays in a process that lacks the requested GPU."""
    options = trainer._accelerator_connector._nbdist_options
    if options["accelerator"] in _GPU_NAMES and not CUDAAccelerator.is_available():
        raise MisconfigurationException(
            f"accelerator={options['accelerator']!r} requires a GPU, but this process has none. "
            'Start a cluster on hosts with GPUs, or pass accelerator="cpu".'
        )


def install_metrics_hook(
    hooks: ExitStack, trainer: Trainer, on_metrics: Callable[[Mapping[str, Any], int], None]
) -> None:
    """Calls `on_metrics(metrics, step)` with the values of `self.log`, until `hooks` closes.

    A public `Logger` would be called only every `log_every_n_steps`, and would change
    `trainer.loggers`.
    """
    connector: Any = trainer._logger_connector

    def log_metrics(original: Any, metrics: Mapping[str, Any], step: int | None = None) -> None:
        current_step = trainer.fit_loop.epoch_loop._batches_that_stepped
        on_metrics(metrics, current_step if step is None else step)
        original(metrics, step)

    def update_step_metrics(original: Any) -> None:
        """Reports the optimizer steps for which Lightning does not call `log_metrics`."""
        if not (
            (trainer.lightning_module.automatic_optimization and is_accumulating_gradients(trainer))
            or connector.should_update_logs
            or getattr(trainer, "fast_dev_run", False)
        ):
            on_metrics(connector.metrics["log"], trainer.fit_loop.epoch_loop._batches_that_stepped)
        original()

    wrap_attribute(connector, "log_metrics", log_metrics, hooks)
    wrap_attribute(connector, "update_train_step_metrics", update_step_metrics, hooks)


def is_accumulating_gradients(trainer: Trainer) -> bool:
    """Whether the current batch ends without an optimizer step.

    `accumulate_grad_batches` alone does not tell, since an epoch's last batch always steps.
    """
    return trainer.fit_loop.epoch_loop._should_accumulate()


def get_progress_attributes(trainer: Trainer) -> dict[str, dict[str, Any]]:
    """The loop counters and metrics, keyed by their owner's attribute path from `trainer`.

    The loops' public `load_state_dict` marks them as restarting from a checkpoint, and has no
    metrics.
    """
    attributes = {
        path: {
            name: value
            for name, value in vars(attrgetter(path)(trainer)).items()
            if isinstance(value, _BaseProgress) or name == "_batches_that_stepped"
        }
        for path in _LOOP_PATHS
    }
    attributes["_logger_connector"] = {
        name: getattr(trainer._logger_connector, name) for name in _METRIC_ATTRIBUTES
    }
    return attributes


def set_progress_attributes(trainer: Trainer, attributes: dict[str, dict[str, Any]]) -> None:
    """Assigns `attributes`, which has the layout of `get_progress_attributes`."""
    for path, values in attributes.items():
        vars(attrgetter(path)(trainer)).update(values)


def count_training_events(trainer: Trainer) -> int:
    """A number that grows with each stage of a batch, an update, a scheduler step and an epoch."""
    loop = trainer.fit_loop.epoch_loop
    progresses = loop.batch_progress, loop.scheduler_progress, trainer.fit_loop.epoch_progress
    return trainer.global_step + sum(sum(vars(each.total).values()) for each in progresses)


def tear_down_trainer(trainer: Trainer) -> None:
    """Cleans up after a failure. Lightning does so only in the process that called `fit`."""
    trainer._teardown()


@contextmanager
def suspend_layer_sync(strategy: ParallelStrategy) -> Iterator[bool]:
    """Keeps `strategy.setup` from applying torch's SyncBatchNorm, which requires a GPU.

    Yields whether the Trainer was given `sync_batchnorm=True`.
    """
    layer_sync, strategy._layer_sync = strategy._layer_sync, None
    try:
        yield bool(layer_sync)
    finally:
        strategy._layer_sync = layer_sync


@contextmanager
def hide_comet_api_keys(loggers: Sequence[CometLogger]) -> Iterator[None]:
    """Clears the loggers' API keys, which their pickles would otherwise contain in plain text."""
    api_keys = [logger._api_key for logger in loggers]
    for logger in loggers:
        logger._api_key = None
    try:
        yield
    finally:
        for logger, api_key in zip(loggers, api_keys, strict=True):
            logger._api_key = api_key


def set_comet_experiment(logger: CometLogger, experiment: Any) -> None:
    """Gives an unpickled logger an experiment. Pickling drops it, and the property is read-only."""
    logger._experiment = experiment
