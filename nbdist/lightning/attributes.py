"""Finds the user's own attributes on a model and its callbacks."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer

type Path = tuple[Any, ...]
"""An owner's index, an attribute's name, and any keys of dicts below it."""

_BUILT_IN_NAMES = frozenset([*vars(LightningModule()), "_hparams", "_hparams_initial"])


def list_owners(trainer: Trainer) -> list[object]:
    """The model, and the callbacks that are not Lightning's own."""
    callbacks: list[object] = vars(trainer)["callbacks"]
    return [
        trainer.lightning_module,
        *(c for c in callbacks if not type(c).__module__.startswith("lightning.")),
    ]


def list_attributes(owners: Sequence[object]) -> list[tuple[Path, Any]]:
    return [
        ((index, name), value)
        for index, owner in enumerate(owners)
        for name, value in vars(owner).items()
        if name not in _BUILT_IN_NAMES
    ]


def resolve_parent(owners: Sequence[object], path: Path) -> Any:
    """The container of the value at `path`, or None if this rank has none."""
    parent: Any = vars(owners[path[0]])
    for key in path[1:-1]:
        parent = parent.get(key) if isinstance(parent, dict) else None
    return parent
