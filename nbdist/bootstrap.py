"""Hands lower layers what they need from higher ones, and installs the patches of other libraries.

`import nbdist` calls `initialize_process`. The lambdas defer the lazy imports until the first call.
"""

import atexit

from .comet.logger import CometLogger
from .compat import (
    accelerate,
    ignite,
    torch_data_parallel,
    torch_training,
    torchmetrics,
    transformers,
)
from .compat.torch_accelerator import call_on_accelerator_init
from .compat.torch_save import patch_load
from .serialization.reducers import register_reducer
from .serialization.references import track_instances
from .supervisor import observer
from .system import accelerator, environment, exit_status, script_rank
from .tracking.loggers import register_logger
from .tracking.run_hooks import hooks
lazy from . import display
lazy from .collectives.world import join_and_leave_world
lazy from .comet.user_experiments import reduce_experiment
lazy from .compat.torch_pickling import reduce_compiled_object, reduce_parametrized_module
lazy from .display.charts.figure import draw_run
lazy from .display.run_listing import format_notebook_table
lazy from .serialization.checkpoints import create_unpickler_class
lazy from .supervisor.script import start_script_supervisor
lazy from .torch import library_hooks
lazy from .torch.recovery.ddp import register_ddp_model, update_ddp_copies
lazy from .torch.recovery.fsdp import register_sharded_module
lazy from .tracking import transformers_callback
lazy from .tracking.api import exit_run
lazy from .tracking.takeover import delete_run


def initialize_process() -> None:
    _set_layer_hooks()
    _register_serialization_hooks()
    _track_training_objects()
    register_logger(CometLogger())
    _register_script_rank()
    # After the exit handler, since it imports `tracking` at once if Transformers is imported.
    _integrate_transformers()
    if environment.get_launcher_size() > 1:
        _install_multi_rank_hooks()


def _set_layer_hooks() -> None:
    observer.create_observer = lambda *args: display.create_observer(*args)
    observer.create_background_observer = lambda *args: display.create_background_observer(*args)
    hooks.draw_run = lambda run: draw_run(run)
    hooks.exit_run = lambda run, error: exit_run(run, error)
    hooks.delete_run = lambda run: delete_run(run)
    hooks.display_sweep = lambda progress, runs: display.display_sweep(progress, runs)
    hooks.format_runs = lambda runs: format_notebook_table(runs)


def _register_serialization_hooks() -> None:
    register_reducer("comet_ml", lambda value: reduce_experiment(value))
    for package in "torch", "builtins":  # a compiled module, and a compiled function
        register_reducer(package, lambda value: reduce_compiled_object(value))
    for package in "torch", "abc":  # a generated class is in its metaclass's module
        register_reducer(package, lambda value: reduce_parametrized_module(value))
    patch_load(lambda record: create_unpickler_class(record))


def _track_training_objects() -> None:
    torch_training.surround_ddp_broadcast(lambda module, group: update_ddp_copies(module, group))
    torch_training.call_after_ddp_init(lambda model: register_ddp_model(model))
    torch_training.call_on_fully_shard(lambda module: register_sharded_module(module))
    for path in *torch_training.TRACKED_CLASSES, "nbdist.torch.sampler:ShardedSampler":
        track_instances(path)


def _register_script_rank() -> None:
    script_rank.start_supervision = lambda: start_script_supervisor()
    script_rank.join_and_leave_world = lambda: join_and_leave_world()
    script_rank.register_process()
    exit_status.watch_main_thread()
    atexit.register(exit_status.exit_if_failed)


def _integrate_transformers() -> None:
    transformers.register_integration("nbdist", lambda: transformers_callback.NbdistCallback)
    transformers.wrap_trainer_calls(
        lambda callbacks: transformers_callback.track_trainer_call(callbacks)
    )


def _install_multi_rank_hooks() -> None:
    local_rank = environment.get_launcher_local_placement()[0]
    # A script may use a GPU before its first collective.
    call_on_accelerator_init(lambda: accelerator.select_device(local_rank))
    accelerate.call_before_state_init(lambda backend: library_hooks.prepare_accelerate(backend))
    accelerate.call_before_sharding(lambda sampler: library_hooks.reject_sharded_sampler(sampler))
    accelerate.wrap_passes(lambda *args: library_hooks.record_accelerate_loader(*args))
    torchmetrics.explain_failed_syncs()
    ignite.call_before_sync(lambda: library_hooks.prepare_ignite())
    torch_data_parallel.call_before_sampler_init(lambda *args: library_hooks.prepare_sampler(*args))
    torch_data_parallel.wrap_sampler_passes(lambda *args: library_hooks.record_sampler(*args))
    torch_data_parallel.call_after_ddp_averaging(
        lambda model: library_hooks.check_ddp_partitions(model)
    )
