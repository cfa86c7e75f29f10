"""Patches the libraries' functions that write a checkpoint in several steps, which have no hooks.

An interrupt between two steps would leave an incomplete checkpoint, or one that mixes old and new
files, so it is deferred until the function returns. `torch.save` and safetensors need no patch:
they replace their one file atomically.
"""

import functools
import shutil
from concurrent import futures
from pathlib import Path
from typing import Any

from nbdist.system.import_hook import call_after_import
from nbdist.system.interrupts import InterruptGuard
from nbdist.system.method_hooks import wrap_attribute

_DCP_MODULE = "torch.distributed.checkpoint.state_dict_saver"
WRITERS = [
    ("accelerate.accelerator", "Accelerator.save_model"),
    ("accelerate.accelerator", "Accelerator.save_state"),
    ("lightning.fabric.fabric", "Fabric.save"),
    ("lightning.pytorch.trainer.trainer", "Trainer.save_checkpoint"),
    ("pytorch_lightning.trainer.trainer", "Trainer.save_checkpoint"),
    (_DCP_MODULE, "async_save"),
    (_DCP_MODULE, "save"),
    ("transformers.modeling_utils", "PreTrainedModel.save_pretrained"),
    ("transformers.trainer", "Trainer._save_checkpoint"),
    ("transformers.trainer", "Trainer.save_model"),
]
"""Each function's module and qualified name."""
_pending_saves: set[futures.Future[Any]] = set()


def protect_checkpoint_writers() -> None:
    """Patches each library when it is imported."""
    call_after_import("transformers.trainer", _remove_incomplete_checkpoints)
    call_after_import(_DCP_MODULE, _track_async_saves)
    for module_name, qualified_name in WRITERS:
        call_after_import(module_name, functools.partial(_defer_interrupts, qualified_name))


def wait_for_async_saves() -> None:
    """Waits for the threads of `async_save`, whose collectives would fail after the job's end."""
    futures.wait(_pending_saves.copy())


def _track_async_saves(module: Any) -> None:
    def start_save(original_save: Any, /, *args: Any, **kwargs: Any) -> Any:
        response = original_save(*args, **kwargs)
        _pending_saves.add(future := getattr(response, "upload_completion", response))
        future.add_done_callback(_pending_saves.discard)
        return response

    wrap_attribute(module, "async_save", start_save)


def _defer_interrupts(qualified_name: str, module: Any) -> None:
    def write_checkpoint(original_write: Any, /, *args: Any, **kwargs: Any) -> Any:
        with InterruptGuard():
            return original_write(*args, **kwargs)

    class_name, _, name = qualified_name.rpartition(".")
    wrap_attribute(getattr(module, class_name) if class_name else module, name, write_checkpoint)


def _remove_incomplete_checkpoints(module: Any) -> None:
    """Transformers resumes from the directory with the highest step, even if it is incomplete.

    Saving fails at one of its collectives if a peer was interrupted before it began to save.
    """

    def save_checkpoint(original_save: Any, trainer: Any, model: Any, trial: Any) -> None:
        try:
            original_save(trainer, model, trial)
        except BaseException:
            name = f"{module.PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
            directory = Path(trainer._get_output_dir(trial), name)
            # The trainer's state is written last.
            if trainer.args.should_save and not (directory / module.TRAINER_STATE_NAME).exists():
                shutil.rmtree(directory, ignore_errors=True)
            raise

    wrap_attribute(module.Trainer, "_save_checkpoint", save_checkpoint)
