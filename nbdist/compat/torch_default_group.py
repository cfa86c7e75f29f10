"""Patches and private names with which a default process group can be completed or replaced."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

_c10d: Any = dist.distributed_c10d


def call_before_init_process_group(callback: Callable[[], object]) -> None:
    """Calls `callback()` at the start of each `init_process_group`.

    Users may have imported that function by name already, so this replaces the function that its
    innermost decorator calls.
    """
    target = inspect.unwrap(_c10d.init_process_group)
    decorator = _c10d.init_process_group
    while decorator.__wrapped__ is not target:
        decorator = decorator.__wrapped__
    cell = decorator.__closure__[decorator.__code__.co_freevars.index("func")]
    original = cell.cell_contents

    @functools.wraps(original)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        callback()
        original(*args, **kwargs)

    cell.cell_contents = init_process_group


def call_before_new_group(callback: Callable[[str | None], object]) -> None:
    """Calls `callback(backend)` before `new_group` reads the default group's store."""
    original = _c10d._new_group_with_tag
    signature = inspect.signature(original)

    @functools.wraps(original)
    def create_group(*args: Any, **kwargs: Any) -> Any:
        callback(signature.bind(*args, **kwargs).arguments.get("backend"))
        return original(*args, **kwargs)

    _c10d._new_group_with_tag = create_group


def set_default_store(store: object) -> None:
    """Replaces the default group's store, with the prefix that `init_process_group` would add."""
    group = _c10d._get_default_group()
    _c10d._world.pg_map[group] = (
        dist.get_backend(),
        _c10d.PrefixStore(f"{group.group_name}/", store),
    )
