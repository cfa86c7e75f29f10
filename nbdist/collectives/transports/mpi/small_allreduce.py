"""The allreduce of one small array between hosts, whose time is that of the Python code it runs."""

import functools
from typing import Any

import numpy as np

from nbdist.core import Channel, reduce_arrays

from ..base import Array, GroupLayout, NullTransport
from .arguments import build_signature
from .relay import CallSignature, Relay

MAX_SMALL_BYTES = 32 << 10
"""From this size, sending each host only its slice saves more than a second exchange costs."""

_MEAN_DTYPES = {np.dtype(np.float32), np.dtype(np.float64)}
_DTYPES = {*_MEAN_DTYPES, np.dtype(np.int32), np.dtype(np.int64)}


class SmallAllreduce(NullTransport):
    """A multi-host group's `fast_path`. Its messages match those of `MpiTransport.allreduce`."""

    def __init__(self, relay: Relay, layout: GroupLayout, channel: Channel) -> None:
        self._relay = relay
        self._channel = channel
        self._leader = layout.local_ranks[0]
        self._host_count = len(layout.ranks_by_host)
        has_equal_hosts = len(set(map(len, layout.ranks_by_host))) == 1
        self._dtypes_by_op = dict.fromkeys(["sum", "min", "max", "prod"], _DTYPES)
        self._dtypes_by_op["mean"] = _MEAN_DTYPES if has_equal_hosts else set()

    def allreduce(self, x: Any, op: Any, inplace: Any, label: str, /) -> Any:
        if not (
            type(x) is np.ndarray
            and type(op) is str
            and x.dtype in self._dtypes_by_op.get(op, ())
            and x.nbytes < MAX_SMALL_BYTES
            and x.flags.carray
            and type(inplace) is bool
        ):
            return None
        signature = _get_signature(op, label, x.dtype, x.shape)

        def collect_data() -> Any:
            return self._channel.allreduce([x], op, False, signature.label)

        def exchange_data(totals: list[Array]) -> list[Array]:
            body = totals[0].ravel().view(np.uint8)
            bodies = self._relay.exchange_bodies([body] * self._host_count)
            reduce_arrays(bodies, x if inplace else totals[0], op)
            return totals

        def distribute_data(totals: list[Array]) -> Any:
            return self._channel.broadcast([x] if inplace else totals, self._leader, True, "")[0]

        return self._relay.run_call(signature, collect_data, exchange_data, distribute_data)


@functools.lru_cache(256)
def _get_signature(op: str, label: str, dtype: Any, shape: tuple[int, ...]) -> CallSignature:
    return build_signature(f"allreduce {op} {label}", np.empty(shape, dtype))
