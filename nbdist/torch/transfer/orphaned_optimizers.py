"""Guards an optimizer that a push or a restart delivers without its model.

It holds copies of the parameters that no model uses, so its steps would have no effect.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from nbdist.errors import NbdistError
from nbdist.serialization.transfers import visit_objects

from ..state import list_parameters


def guard_orphaned_optimizers(namespace: Mapping[str, Any], previous: Mapping[str, Any]) -> None:
    """`previous` is a copy of `namespace` from before the transfer."""
    assigned = {name: value for name, value in namespace.items() if previous.get(name) is not value}
    if not (optimizers := _select_optimizers(assigned)):
        return
    used_ids = find_tensor_ids(assigned)
    for optimizer in _select_optimizers(previous).values():  # it may have inherited these
        used_ids.update(map(id, list_parameters(optimizer)))
    for name, optimizer in optimizers.items():
        is_plain = "param_groups" in vars(optimizer) and "_replica" not in vars(optimizer)
        if is_plain and used_ids.isdisjoint(map(id, list_parameters(optimizer))):
            # After the step, since a closure computes the gradients during it.
            optimizer.register_step_post_hook(partial(_require_gradients, name))


def find_tensor_ids(value: object) -> set[int]:
    """Returns the ids of the tensors that `value` reaches other than through an optimizer."""
    tensor_ids: set[int] = set()

    def record_tensor(part: Any) -> Any:
        if isinstance(part, Tensor):
            tensor_ids.add(id(part))
        return (tuple, ()) if isinstance(part, Tensor | Optimizer) else NotImplemented

    visit_objects(value, record_tensor)
    return tensor_ids


def _select_optimizers(variables: Mapping[str, Any]) -> dict[str, Optimizer]:
    return {name: value for name, value in variables.items() if issubclass(type(value), Optimizer)}


def _require_gradients(name: str, optimizer: Optimizer, *_: object) -> None:
    if all(parameter.grad is None for parameter in list_parameters(optimizer)):
        raise NbdistError(
            f"{name} was pushed or kept without its model, so it holds copies of the parameters, "
            f"which get no gradients. Name both in one command, or create {name} on the ranks."
        )
