"""Patches and private names of torch.distributed and DistributedDataParallel (DDP).

A patch applies to the whole process and is never removed, so install each one only once.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch.distributed.algorithms.join import Join
from torch.distributed.rendezvous import _rendezvous_handlers

type RendezvousResult = tuple[dist.Store, int, int]  # type: ignore[name-defined]
"""The store, this process's rank and the world size."""


def convert_join_work_to_native(work_class: type[dist.Work]) -> None:
    """Makes `Join.notify_join_context` return a completed C++ Work instead of a `work_class`.

    DDP's C++ reducer stores the result without a reference to its Python object. The Python
    overrides would then be lost, and the reducer would wait forever.
    """
    join_class: Any = Join
    original = join_class.notify_join_context

    def notify_join_context(joinable: Any) -> Any:
        work = original(joinable)
        if not isinstance(work, work_class):
            return work
        work.wait()
        return _create_work_from_future(work.get_future())

    join_class.notify_join_context = staticmethod(notify_join_context)


def override_env_rendezvous(handler: Callable[[str], RendezvousResult | None]) -> None:
    """Offers each env:// URL to `handler` first. If it returns None, torch handles the URL.

    The public `register_rendezvous_handler` rejects a scheme that is already registered.
    """
    original = _rendezvous_handlers["env"]

    def run_rendezvous(url: str, **kwargs: Any) -> Iterator[RendezvousResult]:
        if result := handler(url):
            yield result
        yield from original(url, **kwargs)

    _rendezvous_handlers["env"] = run_rendezvous


def is_process_group_registered(process_group: dist.ProcessGroup) -> bool:
    """Whether torch has finished constructing `process_group`, and has not destroyed it since.

    torch's public functions report this only by raising an exception.
    """
    return process_group in dist.distributed_c10d._world.pg_map
