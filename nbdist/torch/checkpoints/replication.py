"""Tells which of a model's or optimizer's tensors data-parallel training keeps equal."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Module
from torch.optim import Optimizer

from nbdist.collectives.replicas import list_replicas

from ..recovery.base import ReplicatedState
from ..state import is_plain_tensor, list_parameters


class Replication:
    """A snapshot of this rank's replicas."""

    def __init__(self) -> None:
        self._trained_ids: set[int] = set()
        equal_weights: dict[int, Tensor] = {}
        unequal_ids: set[int] = set()
        for replica in list_replicas():
            if isinstance(replica, ReplicatedState):
                weights = {id(weight): weight for weight in replica.get_weights().values()}
                self._trained_ids.update(weights)
                equal_weights |= weights
                unequal_ids.update(() if replica.weights_agree else weights)
        self._equal_weights = {i: w for i, w in equal_weights.items() if i not in unequal_ids}

    def is_data_parallel(self, value: object) -> bool:
        parameters = _list_parameters(value)
        return any(id(p) in self._trained_ids or isinstance(p, DTensor) for p in parameters)

    def list_addresses(self, value: Any) -> set[int]:
        """Returns the addresses of the replicated tensors, which a `state_dict` has aliases of."""
        tensors = [p for p in _list_parameters(value) if id(p) in self._equal_weights]
        if isinstance(value, Optimizer):
            algorithm = getattr(getattr(value, "_replica", None), "algorithm", None)
            if algorithm and algorithm.overrides_method("step"):  # it may use local gradients
                return set()
            tensors = [item for p in tensors for item in value.state.get(p, {}).values()]
        return {t.data_ptr() for t in tensors if isinstance(t, Tensor) and is_plain_tensor(t)}


def _list_parameters(value: object) -> list[Tensor]:
    if isinstance(value, Module):
        return list(value.parameters())
    return list_parameters(value) if isinstance(value, Optimizer) else []
