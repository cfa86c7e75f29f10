"""The collectives of a group whose ranks are on several hosts.

Only copies are sent. The user's memory is written last, in a single call, so a rank can abort at
any time and is never left with a partial result.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from nbdist.core import Channel, reduce_arrays
from nbdist.system.interrupts import InterruptGuard

from ..base import Array, GroupLayout, TransferGuard
from .arena_allreduce import ArenaAllreduce
from .arguments import (
    build_signature,
    concatenate_result,
    list_arrays,
    needs_float32,
    reduce_in_float32,
    restore_structure,
)
from .network import EMPTY_BODY
from .packing import (
    get_array_specs,
    pack_arrays,
    pack_ragged_arrays,
    unpack_arrays,
    unpack_byte_arrays,
    unpack_ragged_arrays,
)
from .relay import CallSignature, Relay
from .remote_ranks import RemoteRankTracker
from .small_allreduce import MAX_SMALL_BYTES, SmallAllreduce

_MIN_ARENA_BYTES = 256 << 10


class MpiTransport(Relay):
    """A `GroupTransport` that defines each collective by the three phases of `Relay.run_call`.

    It requires validated arguments, unlike its `fast_path`. It is also the `TransferGuard` of its
    guarded transfers.
    """

    def __init__(self, layout: GroupLayout, tracker: RemoteRankTracker, channel: Channel) -> None:
        super().__init__(layout, tracker, channel)
        self.fast_path = SmallAllreduce(weakref.proxy(self), layout, channel)

    def barrier(self, label: str, timeout: float | None, /) -> bool:
        def wait_locally(_: object = None) -> bool:
            return self._channel.barrier(label, self.get_remaining_seconds())

        def exchange_data(_: object) -> None:
            self.exchange_bodies([EMPTY_BODY] * self._host_count)

        signature = CallSignature("barrier", 0, f"barrier {label}")
        return self.run_call(signature, wait_locally, exchange_data, wait_locally, timeout)

    def synchronize(self) -> None:
        self.barrier("guarded transfer", None)

    def run_guarded_transfer(
        self,
        name: str,
        nbytes: int,
        label: str,
        token: int,
        transfer: Callable[[TransferGuard], object],
        /,
    ) -> bool:
        tokens = self.allgather(np.array(token, np.uint64), f"guarded {name} {label}")
        if len(set(tokens)) > 1:
            return False
        try:
            transfer(self)
        except BaseException:
            self.abort_call("local")
            raise
        return True

    def allreduce(self, x: Any, op: str, inplace: bool, label: str, /) -> Any:
        if (result := self.fast_path.allreduce(x, op, inplace, label)) is not None:
            return result
        if needs_float32(x, op):
            return reduce_in_float32(
                lambda wide, suffix: self.allreduce(wide, op, False, label + suffix), x, inplace
            )
        arrays, signature = list_arrays(x), build_signature(f"allreduce {op} {label}", x)
        host_count = self._host_count
        is_large = signature.nbytes >= _MIN_ARENA_BYTES  # the same on all ranks
        target = arrays[0] if inplace and len(arrays) == 1 and is_large else None
        arena = ArenaAllreduce(self._channel, len(self._local_ranks), self._is_leader, target)

        def collect_data() -> Any:
            if is_large:
                host_results = arena.reduce_locally(op, signature.label)
                if arena.is_applicable:
                    return host_results
            return self._channel.allreduce(arrays, op, False, signature.label)

        def exchange_data(host_results: list[Array]) -> list[Array]:
            if host_count == 2 or signature.nbytes < MAX_SMALL_BYTES:
                is_direct = inplace and len(arrays) == 1 and arrays[0].flags.c_contiguous
                targets = arrays if is_direct else None
                return self._reduce_across_hosts([host_results] * host_count, op, targets)
            splits = [np.array_split(array.reshape(-1), host_count) for array in host_results]
            slices = [[split[index] for split in splits] for index in range(host_count)]
            body = pack_arrays(self._reduce_across_hosts(slices, op))
            bodies = self.exchange_bodies([body] * host_count)
            reduced_slices = map(unpack_arrays, bodies, map(get_array_specs, slices))
            return [
                np.concatenate(parts).reshape(array.shape)
                for array, *parts in zip(host_results, *reduced_slices, strict=True)
            ]

        def distribute_data(results: list[Array]) -> list[Array]:
            if not arena.is_applicable:
                return self._broadcast_from_leader(arrays if inplace else None, results)
            arena.broadcast_locally(results)
            return arrays

        return restore_structure(
            x, self.run_call(signature, collect_data, exchange_data, distribute_data)
        )

    def reduce_scatter(self, x: Any, op: str, label: str, out: Any = None, /) -> Any:
        if needs_float32(x, op):
            result = reduce_in_float32(
                lambda wide, suffix: self.reduce_scatter(wide, op, label + suffix), x, False
            )
            is_final = out is None or type(x) is not np.ndarray
            return result if is_final else concatenate_result([result], x, out)
        arrays, signature = list_arrays(x), build_signature(f"reduce_scatter {op} {label}", x)

        def collect_data() -> list[list[Array]]:
            host_results = self._channel.allreduce(arrays, op, False, signature.label)
            splits = [np.array_split(array, len(self._ranks)) for array in host_results]
            return [
                [split[self._ranks.index(rank)] for rank in ranks for split in splits]
                for ranks in self._ranks_by_host
            ]

        def distribute_data(data: list[Any]) -> list[Array]:
            # A non-leader has the result of `collect_data`, and receives into its host's part.
            local_shards = data if self._is_leader else data[self._host_index]
            self._broadcast_from_leader(None, local_shards)
            start = self._local_ranks.index(self._rank) * len(arrays)
            shards = local_shards[start : start + len(arrays)]
            return [concatenate_result([shard], x, out) for shard in shards]

        exchange_data = partial(self._reduce_across_hosts, op=op)
        return restore_structure(
            x, self.run_call(signature, collect_data, exchange_data, distribute_data)
        )

    def broadcast(self, x: Any, root: int, inplace: bool, label: str, /) -> Any:
        arrays, signature = list_arrays(x), build_signature(f"broadcast {root} {label}", x)
        root_host = next(i for i, ranks in enumerate(self._ranks_by_host) if root in ranks)
        is_root_local = root_host == self._host_index

        def collect_data() -> Any:
            if is_root_local:
                return self._channel.broadcast(arrays, root, False, signature.label)
            self._channel.barrier(signature.label, None)
            return list(map(np.empty_like, arrays))

        def exchange_data(copies: list[Array]) -> list[Array]:
            body = pack_arrays(copies) if is_root_local else EMPTY_BODY
            bodies = self.exchange_bodies([body] * self._host_count)
            if is_root_local:
                return copies
            received = unpack_arrays(bodies[root_host], get_array_specs(arrays))
            return received if inplace or len(received) == 1 else [a.copy() for a in received]

        targets = arrays if inplace and root != self._rank else None
        distribute_data = partial(self._broadcast_from_leader, targets)
        results = self.run_call(signature, collect_data, exchange_data, distribute_data)
        return x if inplace else restore_structure(x, results)

    def allgather(self, x: Any, label: str, out: Any = None, /) -> Any:
        signature = build_signature(f"allgather {label}", x, is_ragged=True)
        arrays = [array if array.ndim else array[None] for array in list_arrays(x)]

        def collect_data() -> Array:
            payload = pack_ragged_arrays(arrays)
            gathered = self._channel.allgather([np.array(len(payload)), payload], signature.label)
            return pack_arrays(gathered)

        def exchange_data(body: Array) -> Array:
            return pack_ragged_arrays(self.exchange_bodies([body] * self._host_count))

        def distribute_data(data: Array) -> list[Array]:
            data = self._channel.allgather(data if self._is_leader else EMPTY_BODY, "")
            bodies = unpack_byte_arrays(data, self._host_count)
            payloads: dict[int, Array] = {}
            for ranks, body in zip(self._ranks_by_host, bodies, strict=True):
                payloads.update(zip(ranks, unpack_byte_arrays(body, len(ranks)), strict=True))
            return self._concatenate_payloads(payloads, arrays, x, out)

        return restore_structure(
            x, self.run_call(signature, collect_data, exchange_data, distribute_data)
        )

    def alltoall(self, x: Any, splits: Sequence[int] | None, label: str, out: Any = None, /) -> Any:
        arrays, signature = list_arrays(x), build_signature(f"alltoall {label}", x, is_ragged=True)
        size, local_size = len(self._ranks), len(self._local_ranks)

        def collect_data() -> tuple[list[int], Array]:
            sections: Any = size if splits is None else np.cumsum(splits)
            parts = [np.array_split(array, sections) for array in arrays]
            payloads = [pack_ragged_arrays([part[i] for part in parts]) for i in range(size)]
            packed = pack_ragged_arrays(payloads)
            lengths = self._channel.allgather(np.array(len(packed)), signature.label).tolist()
            all_to_leader = [len(packed)] + [0] * (local_size - 1)
            return lengths, self._channel.alltoall(packed, all_to_leader, "")

        def exchange_data(collected: tuple[list[int], Array]) -> list[Array]:
            lengths, data = collected
            bounds = pairwise(accumulate(lengths, initial=0))
            by_sender = [unpack_byte_arrays(data[start:end], size) for start, end in bounds]
            outgoing = [
                [payloads[self._ranks.index(to)] for payloads in by_sender for to in ranks]
                for ranks in self._ranks_by_host
            ]
            bodies = self.exchange_bodies(list(map(pack_ragged_arrays, outgoing)))
            incoming = [
                payload
                for ranks, body in zip(self._ranks_by_host, bodies, strict=True)
                for payload in unpack_byte_arrays(body, len(ranks) * local_size)
            ]
            return [pack_ragged_arrays(incoming[i::local_size]) for i in range(local_size)]

        def distribute_data(data: Any) -> list[Array]:
            by_receiver = data if self._is_leader else [EMPTY_BODY] * local_size
            lengths = list(map(len, by_receiver))
            packed = self._channel.alltoall(pack_arrays(by_receiver), lengths, "")
            senders = [rank for ranks in self._ranks_by_host for rank in ranks]
            payloads = dict(zip(senders, unpack_byte_arrays(packed, size), strict=True))
            return self._concatenate_payloads(payloads, arrays, x, out)

        return restore_structure(
            x, self.run_call(signature, collect_data, exchange_data, distribute_data)
        )

    def add_arena(self, fd: int, stride: int, /) -> Array:
        return self._channel.add_arena(fd, stride)

    def _reduce_across_hosts(
        self, parts: list[list[Array]], op: str, targets: list[Array] | None = None
    ) -> list[Array]:
        """Sends `parts[i]` to host `i`, and reduces the parts that all hosts have for this one.

        A mean is computed from the hosts' means, each repeated in proportion to the host's rank
        count, because sums could overflow.
        """
        specs = get_array_specs(parts[self._host_index])
        if parts[0] is parts[-1]:
            bodies = [pack_arrays(parts[0])] * len(parts)
        else:
            bodies = list(map(pack_arrays, parts))
        by_host = [unpack_arrays(body, specs) for body in self.exchange_bodies(bodies)]
        results, sizes = by_host[self._host_index], list(map(len, self._ranks_by_host))
        if op == "mean" and len(set(sizes)) > 1:
            weights = [size // math.gcd(*sizes) for size in sizes]
            weighted = zip(by_host, weights, strict=True)
            by_host = [arrays for arrays, weight in weighted for _ in range(weight)]
        if targets:
            results = targets
        elif len(results) > 1:  # so that each result has separate, aligned memory
            results = list(map(np.empty_like, results))
        for result, *sources in zip(results, *by_host, strict=True):
            reduce_arrays(sources, result, op)
        return results

    def _broadcast_from_leader(
        self, targets: list[Array] | None, arrays: list[Array]
    ) -> list[Array]:
        """Copies the leader's `arrays` to each local rank's `targets`, or else to its `arrays`."""
        results = arrays if targets is None else targets
        leader = self._local_ranks[0]
        self._channel.broadcast(arrays if self._is_leader else results, leader, True, "")
        if self._is_leader and results is not arrays:
            with InterruptGuard():
                for result, array in zip(results, arrays, strict=True):
                    result[...] = array
        return results

    def _concatenate_payloads(
        self, payloads: dict[int, Array], templates: list[Array], x: Any, out: Any
    ) -> list[Array]:
        """Unpacks each rank's payload, and joins the corresponding arrays in rank order."""
        by_rank = [unpack_ragged_arrays(payloads[rank], templates) for rank in self._ranks]
        return [concatenate_result(parts, x, out) for parts in zip(*by_rank, strict=True)]
