"""The algorithm "low_precision_decentralized"."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nbdist.system.arguments import parse_integer

from .base import Algorithm, flatten_tensors
from .exchanges import permute_tensor
from .quantisation import add_dequantised, quantise

_PUBLISHED_KEY = "w"  # in `state`, and therefore in checkpoints


@dataclass
class LowPrecisionDecentralized(Algorithm):
    """Peers form a ring, and send 8-bit weight deltas to their two neighbours.

    A peer's published weights are those that its neighbours know. Its copies of theirs are not
    saved, because they can be exchanged again.

    Args:
        communication_interval: The number of steps between exchanges.
        hierarchical: See `Algorithm.hierarchical`.
    """

    communication_interval: int = 1
    hierarchical: bool | None = None
    _neighbour_weights: tuple[Tensor, ...] = field(init=False, repr=False)

    def step(self, update: Callable[[], object]) -> None:
        if self.averaging_group.rank == 0:
            self._ensure_weights_published()
        update()
        if self.steps % self.communication_interval == 0:
            self.change_weights(self._mix_weights)

    def _mix_weights(self, weights: Tensor) -> None:
        published, (left, right) = self.state[_PUBLISHED_KEY], self._neighbour_weights
        # In place, since faulting in a temporary of this size takes longer than the arithmetic.
        weights.add_(left, alpha=1 / 3).add_(right, alpha=1 / 3).sub_(published, alpha=5 / 3)
        # As int8, since uint8 may hold a pickle, and so is hashed between hosts.
        local_delta = quantise(weights).view(torch.int8)
        deltas = local_delta, *self._exchange_with_neighbours(local_delta)
        for target, delta in zip((published, left, right), deltas, strict=True):
            add_dequantised(target, delta.view(torch.uint8))
        weights.copy_(published)

    def _exchange_with_neighbours(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the left neighbour's `tensor` and the right neighbour's."""
        index, peers = self.peers.rank, self.peers
        left = permute_tensor(tensor, index + 1, peers)
        return left, permute_tensor(tensor, index - 1, peers) if peers.size > 2 else left.clone()

    def _ensure_weights_published(self) -> None:
        """Exchanges exact weights after a reset, a load, or a change of trainable parameters."""
        trainable, published = self.list_trainable_parameters(), self.state.get(_PUBLISHED_KEY)
        if published is None or len(published) != sum(map(Tensor.numel, trainable)):
            published = flatten_tensors(trainable)
        elif self._neighbour_weights:
            return
        self.state[_PUBLISHED_KEY] = published = published.to(trainable[0].device)
        self._neighbour_weights = self._exchange_with_neighbours(published)

    def reset(self) -> None:
        self.state, self._neighbour_weights = {}, ()

    def check(self) -> None:
        parse_integer("communication_interval", self.communication_interval, 1)
