"""A trainer as replicated state, since a failure can leave the ranks' trainers a step apart."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from nbdist.collectives import broadcast_object
from nbdist.collectives.group import Group
from nbdist.collectives.world import get_world
from nbdist.compat.lightning import (
    count_training_events,
    get_progress_attributes,
    set_progress_attributes,
)
from nbdist.torch.recovery.base import ReplicatedState
from nbdist.torch.state import broadcast_optimizer_state, broadcast_parameters, get_named_tensors


class TrainerReplica(ReplicatedState):
    """Adds the loops' counters and the callbacks' states to the model and its optimizers.

    Lightning requires that callbacks with a state have distinct `state_key`s.
    """

    def __init__(self, trainer: Any) -> None:
        self.has_failed = False
        self._model = trainer.lightning_module
        super().__init__(trainer, f"Trainer({type(self._model).__name__})", get_world().ranks)

    @property
    def weights_agree(self) -> bool:
        """Between a trainer's jobs the model is a plain one, and each job broadcasts it."""
        return False

    def get_weights(self) -> dict[str, Tensor]:
        return dict(self._model.named_parameters())

    def get_progress(self) -> tuple[bool, int]:
        """The source is the rank with the most events, whose scheduler matches its updates."""
        return not self.has_failed, count_training_events(self.get_owner())

    def find_optimizers(self, group: Group) -> list[Optimizer]:
        # Lightning's placeholder optimizer has no groups.
        return [optimizer for optimizer in self.get_owner().optimizers if optimizer.param_groups]

    def broadcast_state(self, optimizers: list[Optimizer], root: int, group: Group) -> None:
        trainer = self.get_owner()
        attributes, callback_states = broadcast_object(
            (
                get_progress_attributes(trainer)
                | {"strategy": {"progress": trainer.strategy.progress}},
                {each.state_key: each.state_dict() for each in trainer.callbacks},
            ),
            root,
            group=group,
        )
        if group.host.rank != root:
            set_progress_attributes(trainer, attributes)
            for callback in trainer.callbacks:
                if state := callback_states.get(callback.state_key):
                    callback.load_state_dict(state)
        self.has_failed = False
        broadcast_parameters(get_named_tensors(self._model), root, group=group)
        for optimizer in optimizers:
            broadcast_optimizer_state(optimizer, root, group=group)
