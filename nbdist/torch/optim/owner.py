"""Finds the model of an optimizer that was wrapped without one."""

from torch import nn
from torch.optim import Optimizer

from nbdist.collectives.group import Group
from nbdist.serialization.references import find_instances

from ..state import list_parameters


def find_model(optimizer: Optimizer, group: Group) -> tuple[nn.Module | None, nn.Module | None]:
    """Scans the heap for the modules that hold all of `optimizer`'s parameters. A collective.

    Returns:
        The largest module that has no other trainable parameter, since those may be meant to differ
        by rank, and the largest of all, whose buffers a forward pass modifies. Either may be None.
    """
    ids, owners = set(map(id, list_parameters(optimizer))), {}
    for module in find_instances(nn.Module):
        # A failed `__init__` leaves a module without attributes.
        if "training" in vars(module) and ids <= set(map(id, module.parameters())):
            is_covered = all(id(p) in ids or not p.requires_grad for p in module.parameters())
            owners[len(list(module.modules())), type(module).__qualname__, is_covered] = module
    # Some ranks may have further containers around the model.
    common_keys = set(owners).intersection(*group.exchange_objects(set(owners), "wrapping"))
    keys = sorted(common_keys, reverse=True)
    model = next((owners[key] for key in keys if key[-1]), None)
    return model, owners[keys[0]] if keys else None
