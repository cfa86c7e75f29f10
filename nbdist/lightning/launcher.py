"""Runs `fit`, `validate`, `test` or `predict`: in this process on a rank, else on the cluster."""

import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from IPython.core.getipython import get_ipython
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CometLogger
from lightning.pytorch.trainer.states import TrainerFn

from nbdist.cluster import Cluster
from nbdist.cluster.current import current_cluster, start_current_cluster
from nbdist.compat.lightning import (
    BaseLauncher,
    hide_comet_api_keys,
    require_requested_accelerator,
    resolve_accelerator_again,
    set_comet_experiment,
    tear_down_trainer,
)
from nbdist.errors import ClusterError, NbdistError
from nbdist.system import accelerator
from nbdist.system.rank_format import format_rank_count
from nbdist.tracking import register_logger_key
from nbdist.tracking.notices import is_interactive

from .attribute_state import compute_attribute_digests, warn_of_partial_attributes
from .environment import is_rank
from .random_state import RandomState, derive_seed
from .trainer_result import InitialState, TrainerResult

_SEED_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")
# Rank 0 stores its TrainerResult in this variable, which can be pulled even after a failure.
_RESULT_VARIABLE = "_nbdist_trainer_result"


@dataclass
class _JobContext:
    """What a job takes from the kernel, besides the trainer and its arguments."""

    job_id: uuid.UUID
    experiments: list[Any]
    """Those of the CometLoggers, since pickling a logger drops its experiment."""
    seed_variables: dict[str, str]
    random_state: RandomState


class Interrupted(BaseException):
    """Raised by an interrupted `fit`, `validate`, `test` or `predict`.

    It replaces KeyboardInterrupt, on which Lightning would ignore all further interrupts and exit.
    The model and the trainer keep their progress.

    Example:
        try:
            trainer.fit(model, loader)
        except nbdist.lightning.Interrupted:
            trainer.save_checkpoint("interrupted.ckpt")
    """

    def _render_traceback_(self) -> list[str]:
        """IPython shows this instead of a traceback."""
        return [f"Interrupted: {self}"]


class Launcher(BaseLauncher):
    """The strategy's launcher, through which Lightning calls each of a trainer's entry points."""

    is_interactive_compatible = True

    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer = kwargs.pop("trainer")
        try:
            if cluster := _resolve_cluster(trainer):
                return _run_on_cluster(cluster, trainer, function, args)
            require_requested_accelerator(trainer)
            return function(*args, **kwargs)
        except KeyboardInterrupt:
            raise Interrupted("the model and the trainer keep their progress so far.") from None

    def kill(self, signum: Any) -> None:
        """Does nothing, since the ranks belong to the cluster and outlive the trainer."""


def _resolve_cluster(trainer: Any) -> Cluster | None:
    """Starts a cluster if needed. Returns None on a rank, and in a plain script with one device."""
    requested_size = trainer.num_devices if trainer.num_devices > 1 else None
    cluster = None
    if not is_rank():
        cluster = trainer.strategy.cluster or current_cluster()
        if not cluster and (requested_size or is_interactive()):
            cluster = start_current_cluster(n=requested_size)
    if requested_size and requested_size != (
        size := cluster.size if cluster else trainer.world_size
    ):
        raise ClusterError(
            f"the trainer has devices={requested_size}, but there are {format_rank_count(size)}. "
            "Omit `devices` to use all ranks."
        )
    return cluster


def _run_on_cluster(cluster: Cluster, trainer: Any, function: Callable[..., Any], args: Any) -> Any:
    model = trainer.lightning_module if args[0] is None else args[0]
    trainer.strategy.connect(model)
    model.trainer = trainer
    named_cluster = cluster.options(name=f"{type(model).__name__}.{trainer.state.fn.value}")
    comet_loggers = _get_comet_loggers(trainer)
    context = _JobContext(
        job_id=uuid.uuid4(),
        experiments=[logger.experiment for logger in comet_loggers],
        seed_variables={name: os.environ[name] for name in _SEED_VARIABLES if name in os.environ},
        random_state=RandomState.capture_state(),
    )
    try:
        with hide_comet_api_keys(comet_loggers):
            outcomes = named_cluster.run(_run_on_rank, trainer, function, args, context)
    except BaseException:
        with suppress(NbdistError):  # rank 0 may have died, or never have started the job
            _pull_trainer_result(cluster, trainer, context.job_id)
        raise
    _pull_trainer_result(cluster, trainer, context.job_id)
    results, digests_by_rank = zip(*outcomes, strict=True)
    warn_of_partial_attributes(digests_by_rank)
    return results[0]


def _run_on_rank(
    trainer: Any, function: Callable[..., Any], args: Any, context: _JobContext
) -> tuple[Any, dict[str, bytes]]:
    """Returns the result of `function` on rank 0, and the digests of evaluation's attributes."""
    os.environ.update(context.seed_variables)
    context.random_state.restore_state()
    accelerator.seed_generators(derive_seed())
    for logger, experiment in zip(_get_comet_loggers(trainer), context.experiments, strict=True):
        set_comet_experiment(logger, experiment)
        register_logger_key("comet", experiment.get_key())
    strategy, model = trainer.strategy, trainer.lightning_module
    model.trainer = trainer
    resolve_accelerator_again(trainer)
    strategy.set_world_ranks()
    initial_state = InitialState(trainer)
    try:
        result = function(*args)
    except BaseException:
        with suppress(Exception):
            tear_down_trainer(trainer)
        raise
    finally:
        strategy.discard_replica()  # the kernel's trainer continues, not this copy
        if strategy.coordinator:
            strategy.coordinator.complete_outputs()
        if trainer.is_global_zero:
            shell: Any = get_ipython()
            state = TrainerResult.capture_state(trainer, initial_state)
            shell.user_ns[_RESULT_VARIABLE] = {context.job_id: state}
    # Training has per-rank values, such as the last loss, for which rank 0's serve.
    digests = {} if trainer.state.fn == TrainerFn.FITTING else compute_attribute_digests(trainer)
    return result if trainer.is_global_zero else None, digests


def _pull_trainer_result(cluster: Cluster, trainer: Trainer, job_id: uuid.UUID) -> None:
    """Applies rank 0's TrainerResult to `trainer`, unless an earlier job left it. Releases it."""
    results = cluster.pull(_RESULT_VARIABLE, rank=0)
    cluster.options(ranks=[0]).push(**{_RESULT_VARIABLE: {}})
    if job_id in results:
        results[job_id].restore_state(trainer)


def _get_comet_loggers(trainer: Trainer) -> list[CometLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, CometLogger)]
