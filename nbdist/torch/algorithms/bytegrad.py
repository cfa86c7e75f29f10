"""The algorithm "bytegrad"."""

from dataclasses import dataclass

from torch import Tensor

from .base import Algorithm
from .quantisation import quantised_mean


@dataclass
class ByteGrad(Algorithm):
    """Averages gradients quantised to 8 bits, a quarter of the size of float32.

    Args:
        hierarchical: See `Algorithm.hierarchical`.
    """

    weights_agree = True
    hierarchical: bool | None = None

    def exchange_gradients(self, bucket: Tensor) -> None:
        if self.peers.size > 1:
            quantised_mean(bucket, self.peers, self.peer_weight)
