"""The private state in which libraries cache the process's rank. This imports none of them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from nbdist.system.scoped_state import replace_attributes, suspend_mappings


class Placement(NamedTuple):
    rank: int
    local_rank: int


type CacheScope = Callable[[Any, Placement, Placement], AbstractContextManager[object]]
"""Gets the module, the placement within the block, and the placement after it."""


@contextmanager
def _set_rank_zero_only(module: Any, rank: int, final_rank: int) -> Iterator[None]:
    """The previous value is not restored, since the module may have been imported in the block."""
    module.rank_zero_only.rank = rank
    try:
        yield
    finally:
        module.rank_zero_only.rank = final_rank


CACHE_SCOPES: dict[str, CacheScope] = {
    "accelerate.state": lambda module, *_: suspend_mappings(
        module.PartialState._shared_state,
        module.AcceleratorState._shared_state,
        module.GradientState._shared_state,
    ),
    "ignite.distributed.utils": lambda module, *_: replace_attributes(
        module, _model=module._SerialModel(), _need_to_sync=True
    ),
    "lightning_utilities.core.rank_zero": lambda module, inner, outer: _set_rank_zero_only(
        module, inner.rank, outer.rank
    ),
    "torchmetrics.utilities.prints": lambda module, inner, outer: _set_rank_zero_only(
        module, inner.local_rank, outer.local_rank
    ),
}
"""By the name of the module that has the cache."""
