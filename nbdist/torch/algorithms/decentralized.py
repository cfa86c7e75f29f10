"""The algorithm "decentralized"."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from nbdist.collectives import allreduce
from nbdist.system.arguments import parse_integer

from .base import Algorithm
from .exchanges import permute_tensor


@dataclass
class Decentralized(Algorithm):
    """Each peer computes a local gradient, averages its weights with other peers', and steps.

    Args:
        peer_selection_mode: "all" averages over all peers. "shift_one" averages with one partner,
            which changes every round.
        communication_interval: The number of steps between rounds of averaging.
        hierarchical: See `Algorithm.hierarchical`.
    """

    peer_selection_mode: str = "all"
    communication_interval: int = 1
    hierarchical: bool | None = None

    def step(self, update: Callable[[], object]) -> None:
        if self.steps % self.communication_interval == 0:
            self.change_weights(self._mix_weights)
        update()

    def _mix_weights(self, weights: Tensor) -> None:
        if self.peer_selection_mode == "all" or self.peers.size == 1:
            allreduce(weights, "mean", inplace=True, group=self.peers)
            return
        # The lower half of the peers is paired with the upper half, shifted by one every round.
        index, half = self.peers.rank, self.peers.size // 2
        shift = self.steps // self.communication_interval
        partner = half + (shift + index) % half if index < half else (index - half - shift) % half
        weights.add_(permute_tensor(weights, partner, self.peers)).div_(2)

    def check(self) -> None:
        parse_integer("communication_interval", self.communication_interval, 1)
        if (mode := self.peer_selection_mode) not in ("all", "shift_one"):
            raise ValueError(f'peer_selection_mode must be "all" or "shift_one", got {mode!r}')
        if mode == "shift_one" and self.peers.size % 2 and self.peers.size > 1:
            raise ValueError(f"shift_one requires an even number of peers, got {self.peers.size}")
