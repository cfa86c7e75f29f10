"""Patches of Accelerate, on which Transformers' `Trainer` runs. This does not import Accelerate."""

from collections.abc import Callable
from typing import Any

from nbdist.system.method_hooks import call_before_method, wrap_method


def call_before_state_init(callback: Callable[[str | None], bool]) -> None:
    """Calls `callback(requested_backend)` before Accelerate looks for a process group.

    If it returns True, Accelerate gets `cpu=True`, without which it ignores the group on a host
    without a GPU. `ACCELERATE_USE_CPU` would not apply to a plain `PartialState()`.
    """

    def initialize_state(original: Any, state: Any, cpu: bool = False, **options: Any) -> None:
        original(state, callback(options.get("backend")) or cpu, **options)

    wrap_method("accelerate.state:PartialState.__init__", initialize_state)


def call_before_sharding(callback: Callable[[object], object]) -> None:
    """Calls `callback(sampler)` before `Accelerator.prepare` shards a loader with that sampler."""

    def report_sampler(_shard: object, batch_sampler: object, *_: object, **__: object) -> None:
        callback(getattr(batch_sampler, "sampler", None))

    call_before_method("accelerate.data_loader:BatchSamplerShard.__init__", report_sampler)


def wrap_passes(wrap_batches: Callable[[Any, Any], Any]) -> None:
    """Makes a loader that Accelerate has sharded yield from `wrap_batches(loader, batches)`."""
    wrap_method(
        "accelerate.data_loader:DataLoaderShard.__iter__",
        lambda original, loader: wrap_batches(loader, original(loader)),
    )
