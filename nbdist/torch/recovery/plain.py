"""The replica of a plain optimizer whose own hooks keep the weights equal, as Adasum's do."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from nbdist.collectives.group import Group

from ..state import broadcast_optimizer_state, broadcast_parameters, list_parameters
from .base import ReplicatedState
from .optimizers import get_record, track_updates


class OptimizerReplica(ReplicatedState):
    """It is tracked for as long as the caller keeps it."""

    def __init__(self, optimizer: Optimizer, ranks: Sequence[int]) -> None:
        track_updates()
        super().__init__(optimizer, type(optimizer).__name__, ranks)

    @property
    def weights_agree(self) -> bool:
        """The user may broadcast the weights at any time before the first step."""
        return bool(get_record(self.get_owner()).last_update_time)

    def get_weights(self) -> dict[str, Tensor]:
        parameters = list_parameters(self.get_owner())
        return {f"optimizer's parameter {index}": p for index, p in enumerate(parameters)}

    def find_optimizers(self, group: Group) -> list[Optimizer]:
        return [self.get_owner()]

    def broadcast_state(self, optimizers: list[Optimizer], root: int, group: Group) -> None:
        broadcast_parameters(self.get_weights(), root, group=group)
        broadcast_optimizer_state(self.get_owner(), root, group=group)
