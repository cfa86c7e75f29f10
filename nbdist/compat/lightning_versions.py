"""Gives concurrent trials distinct `version_N` directories. This does not import Lightning.

A logger selects N by listing the existing directories, and creates its own later. Trials that
select the same N overwrite each other's checkpoints. This wraps the private `_get_next_version`.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from nbdist.system.method_hooks import wrap_attribute

LOGGER_CLASS_NAMES = {
    "lightning.fabric.loggers.csv_logs": "CSVLogger",
    "lightning.fabric.loggers.tensorboard": "TensorBoardLogger",
    "lightning.pytorch.loggers.tensorboard": "TensorBoardLogger",
}
"""By module name, the classes that define `_get_next_version`."""


@contextmanager
def reserve_versions(module: Any) -> Iterator[None]:
    """In the block, rank 0's logger of `module` creates its directory as it selects a version."""
    with ExitStack() as hooks:
        logger_class = getattr(module, LOGGER_CLASS_NAMES[module.__name__])
        if module.rank_zero_only.rank == 0:
            wrap_attribute(logger_class, "_get_next_version", _reserve_next_version, hooks)
        yield


def _reserve_next_version(get_next_version: Callable[[Any], int], logger: Any) -> int:
    while (version := get_next_version(logger)) != logger._version:
        logger._version = version
        with suppress(FileExistsError):
            logger._fs.makedirs(logger.log_dir, exist_ok=False)
            break
    return version
