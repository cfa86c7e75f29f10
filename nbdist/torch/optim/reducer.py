"""Averages the gradients of a fixed list of parameters across the ranks."""

import uuid
from collections.abc import Collection, Sequence
from functools import partial
from operator import attrgetter, is_

from torch import Tensor

from nbdist.collectives import allreduce
from nbdist.collectives.executor import Handle
from nbdist.collectives.reductions import allreduce_active_ranks
from nbdist.errors import MismatchError
from nbdist.system.allocator import RETAINED_HEAP_BYTES, retain_freed_memory

from ..algorithms import Algorithm
from ..sparse import average_sparse_gradient
from .bucket import Bucket
from .flat_bucket import FlatBucket, partition_parameters
from .in_place_bucket import InPlaceBucket
from .loss_totals import AVERAGING_DESCRIPTION, run_averaging_call
from .options import AveragingOptions

_is_on_cpu = attrgetter("is_cpu")


class GradientReducer:
    """Holds the buckets of `parameters`, and reduces them. Constructing one is a collective.

    A parameter whose `id` is in `sparse_ids` gets no bucket, and is reduced separately.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        sparse_ids: Collection[int],
        algorithm: Algorithm,
        options: AveragingOptions,
    ) -> None:
        self.parameters = parameters
        self._algorithm = algorithm
        self._allows_uneven_passes = not options.average_aggregated_gradients
        self._group = group = algorithm.averaging_group
        self._has_custom_exchange = algorithm.overrides_method("exchange_gradients")
        layout = [
            (p.dtype, p.shape, p.stride(), p.device.type, id(p) in sparse_ids) for p in parameters
        ]
        step_group = algorithm.group if algorithm.is_synchronous else group
        proposed_name = uuid.uuid4().hex[:6]
        names, layouts = zip(
            *step_group.exchange_objects((proposed_name, layout), "the comparison of gradients"),
            strict=True,
        )
        if any(other != layout for other in layouts):
            raise MismatchError(
                "the ranks differ in which parameters are frozen or sparse, or in a parameter's "
                "device type or memory format. Make these identical on all ranks."
            )
        self.name: str = names[0]
        """Labels the reductions, so that they cannot match another optimizer's of equal size."""
        self.spans_hosts = (algorithm.group if self._has_custom_exchange else group).spans_hosts
        self.has_peers = group.size > 1 or self._has_custom_exchange
        retain_freed_memory()
        self._is_in_place = self._supports_in_place(options)
        self._tensor_formats = self._list_tensor_formats(parameters)
        self._sparse_parameters = [p for p in parameters if id(p) in sparse_ids]
        dense_parameters = [p for p in parameters if id(p) not in sparse_ids]
        self.buckets = self._create_buckets(dense_parameters, options)

    def matches_parameters(self, parameters: Sequence[Tensor]) -> bool:
        """False once a parameter has been added, frozen, unfrozen, converted or moved."""
        return self._list_tensor_formats(parameters) == self._tensor_formats and all(
            map(is_, parameters, self.parameters)
        )

    def start_bucket_reduction(self, index: int) -> Handle:
        """Reduces a bucket asynchronously. All ranks must reduce buckets in index order."""
        bucket = self.buckets[index]
        self._group.validate_arguments(partial(bucket.pack_gradients, 1, True))
        operand = bucket.operand
        return self._group.submit_call(
            partial(self._reduce_bucket, index), operand.device, "allreduce", operand.arrays
        )

    def average_gradients(
        self, divisor: int, started_reductions: Sequence[Handle] | None, signal: bool
    ) -> bool:
        """Completes the reduction of all gradients, and divides them by `divisor`.

        A term that was averaged earlier is equal on all ranks, so accumulation stays correct.
        `started_reductions` is None outside a backward pass.

        Returns:
            Whether `signal` was True on any rank of the averaging group. False without buckets.
        """
        are_accumulated, started_reductions = (
            started_reductions is not None,
            started_reductions or (),
        )
        for bucket in self.buckets[len(started_reductions) :]:
            self._group.validate_arguments(partial(bucket.pack_gradients, divisor, are_accumulated))
        if signal and self.buckets:
            self.buckets[-1].set_signal()  # the last bucket is never started early
        for handle in started_reductions:
            handle.wait()
        for index in range(len(started_reductions), len(self.buckets)):
            self._reduce_bucket(index)
        allows_sparse = self._algorithm.is_plain_averaging
        signals = [bucket.unpack_gradients(divisor, allows_sparse) for bucket in self.buckets]
        for parameter in self._sparse_parameters:
            mean = average_sparse_gradient(parameter.grad, parameter, self._group)
            parameter.grad = None if mean is None else mean / divisor
        return any(signals)

    def _supports_in_place(self, options: AveragingOptions) -> bool:
        """All other cases send, convert or expose one flat tensor."""
        sends_from_cpu = self.spans_hosts and any(map(_is_on_cpu, self.parameters))
        return not (sends_from_cpu or self._has_custom_exchange or options.compression)

    def _create_buckets(self, parameters: list[Tensor], options: AveragingOptions) -> list[Bucket]:
        if self._is_in_place and all(map(_is_on_cpu, parameters)):
            return [InPlaceBucket(parameters, self._group)]
        partitions = partition_parameters(parameters, self.spans_hosts)
        if self._is_in_place:
            return [InPlaceBucket(partition, self._group) for partition in partitions]
        is_model_large = sum(parameter.nbytes for parameter in parameters) > RETAINED_HEAP_BYTES
        return [
            FlatBucket(partition, self._group, options.compressed_dtype, is_model_large)
            for partition in partitions
        ]

    def _list_tensor_formats(self, parameters: Sequence[Tensor]) -> list[object]:
        """Returns what the buckets depend on."""
        if self._is_in_place:
            return list(map(_is_on_cpu, parameters))
        return [(parameter.dtype, parameter.stride(), parameter.is_cpu) for parameter in parameters]

    def _reduce_bucket(self, index: int) -> None:
        def describe_call() -> str:
            return f"{AVERAGING_DESCRIPTION} (optimizer {self.name}, bucket {index})"

        bucket, algorithm = self.buckets[index], self._algorithm
        run_averaging_call(
            lambda: allreduce_active_ranks(
                self._group, bucket.operand, "mean", True, describe_call, f"{self.name} {index}"
            ),
            self._group,
            self._allows_uneven_passes,
        )
        if self._has_custom_exchange and isinstance(bucket, FlatBucket):
            algorithm.apply_on_peers(
                partial(allreduce, op="max", inplace=True, group=algorithm.peers), bucket.flags
            )
            algorithm.apply_on_peers(algorithm.exchange_gradients, bucket.buffer.gradients)
