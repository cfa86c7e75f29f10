"""`Algorithm`, the base class of all algorithms, and helpers for its subclasses."""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from nbdist.collectives import broadcast, new_group
from nbdist.collectives.group import Group

from ..state import list_parameters


class Algorithm:
    """The base class of rules by which ranks exchange gradients or weights.

    Override `exchange_gradients`, `step` or both. With neither, each rank trains independently.
    The arguments of a subclass's `__init__` are its options, which `DistributedOptimizer` passes
    on. Its collectives take `group=self.peers`.

    Example:
        >>> class SignSGD(Algorithm):
        ...     weights_agree = True
        ...
        ...     def exchange_gradients(self, bucket):
        ...         bucket.copy_(nbdist.allreduce(bucket.sign(), group=self.peers).sign())
        >>> optimizer = DistributedOptimizer(sgd, model, algorithm=SignSGD)
    """

    weights_agree: ClassVar[bool] = False
    """Whether all ranks should hold equal weights after each step, which is then checked."""
    hierarchical: bool | None = False
    """Whether a host's ranks average their gradients and act as one peer. None: if multi-host."""
    is_plain_averaging: ClassVar[bool] = False
    """Whether the exact mean gradient over all ranks is the whole rule, as by default."""

    optimizer: Optimizer
    """The wrapped optimizer."""
    group: Group
    """All ranks that train together."""
    averaging_group: Group
    """The ranks whose gradients are averaged exactly with this rank's, and that act as one peer."""
    peers: Group
    """The first rank of each averaging group."""
    steps: int
    """The number of completed steps."""
    state: dict[str, Any]
    """This rank's state, which the optimizer's `state_dict` includes."""
    unattached_copy: Algorithm
    """This instance as constructed: its options and initial `state`, without groups to pickle."""

    def exchange_gradients(self, bucket: Tensor) -> None:
        """Override it to modify gradients. It runs on the peers, during or after `backward()`.

        Args:
            bucket: The gradients of several parameters as one flat tensor, to modify in place.

        Example:
            >>> def exchange_gradients(self, bucket):
            ...     nbdist.allreduce(bucket, "mean", inplace=True, group=self.peers)
        """

    def step(self, update: Callable[[], object]) -> None:
        """Override it to act around the parameter update. It runs on all ranks.

        Args:
            update: The `step` method of the wrapped optimizer.

        Example:
            >>> def step(self, update):
            ...     update()
            ...     self.change_weights(lambda weights: weights.clamp_(-1, 1))
        """
        update()

    def check(self) -> None:
        """Override it to raise `ValueError` for unsupported options, `optimizer` or `peers`.

        Example:
            >>> def check(self):
            ...     if self.peers.size % 2:
            ...         raise ValueError("the number of ranks must be even")
        """

    def reset(self) -> None:
        """Override it to drop state that depends on the weights, after they have been replaced.

        Example:
            >>> def reset(self):
            ...     self.state.pop("previous_weights", None)
        """

    def change_weights(self, change: Callable[[Tensor], object]) -> None:
        """Calls `change` on the peers, and writes its result to the weights of all ranks.

        Args:
            change: Modifies in place one flat tensor of all trainable weights.

        Example:
            >>> self.change_weights(lambda x: allreduce(x, "mean", inplace=True, group=self.peers))
        """
        weights = flatten_tensors(trainable := self.list_trainable_parameters())
        self.apply_on_peers(change, weights)
        unflatten_into(weights, trainable)

    # The remaining members are for nbdist's algorithms and optimizer, and are not public.

    @property
    def is_synchronous(self) -> bool:
        """Whether all ranks take the next step together."""
        return True

    @property
    def has_background_task(self) -> bool:
        """Whether communication continues between steps, until `finish_background_task`."""
        return False

    @property
    def peer_weight(self) -> float:
        """The factor that makes a mean over peers equal the mean over ranks, if hosts differ."""
        return self.averaging_group.size * self.peers.size / self.group.size

    def stop_local_steps(self) -> None:
        """Declares, without blocking, that this rank takes no more steps. Peers may continue."""

    def finish_background_task(self) -> None:
        """Finishes the background task, if any. This is a collective."""

    def apply_on_peers(self, modify: Callable[[Tensor], object], tensor: Tensor) -> None:
        """Each peer modifies `tensor` in place, and broadcasts it to its averaging group."""
        group = self.averaging_group
        if group.rank == 0:
            modify(tensor)
        if group.size > 1:
            broadcast(tensor, group.ranks[0], inplace=True, group=group)

    def list_trainable_parameters(self) -> list[Tensor]:
        return [p for p in list_parameters(self.optimizer) if p.requires_grad]

    def overrides_method(self, name: str) -> bool:
        return getattr(type(self), name) is not getattr(Algorithm, name)

    def attach_optimizer(self, optimizer: Optimizer, group: Group) -> None:
        """Initialises the attributes that are not options. This is a collective."""
        self.unattached_copy = copy.copy(self)
        self.get_optimizer = weakref.ref(optimizer)  # the optimizer owns this object
        self.optimizer, self.group, self.steps = weakref.proxy(optimizer), group, 0
        self.state = self.copy_initial_state()
        self.averaging_group, self.peers = self._create_groups()

    def copy_initial_state(self) -> dict[str, Any]:
        return copy.deepcopy(getattr(self.unattached_copy, "state", {}))

    def _create_groups(self) -> tuple[Group, Group]:
        """Returns new groups, so that the program's collectives cannot interleave with theirs."""
        group = self.group
        is_hierarchical = group.spans_hosts if self.hierarchical is None else self.hierarchical
        partition = (
            group.host.group_by_host(group.ranks) if is_hierarchical else [[r] for r in group.ranks]
        )
        averaging_group = new_group(next(ranks for ranks in partition if group.host.rank in ranks))
        return averaging_group, new_group(ranks[0] for ranks in partition)


def flatten_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Returns a concatenated copy, in float32 or wider, on the first tensor's device."""
    flat = torch.cat([tensor.detach().reshape(-1).to(tensors[0].device) for tensor in tensors])
    return flat.to(torch.promote_types(flat.dtype, torch.float32))


def unflatten_into(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    """Copies consecutive segments of `flat` into `tensors`."""
    segments = flat.split([tensor.numel() for tensor in tensors])
    with torch.no_grad():
        for tensor, segment in zip(tensors, segments, strict=True):
            tensor.copy_(segment.view_as(tensor))
