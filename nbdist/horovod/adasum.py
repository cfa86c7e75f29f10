"""The Adasum reduction, which adds orthogonal tensors and averages parallel ones."""

from collections.abc import Sequence

from torch import Tensor

from nbdist import collectives
from nbdist.collectives.group import Group


def reduce_adasum(tensors: Sequence[Tensor], group: Group) -> None:
    """Combines each tensor in place, pairwise over the ranks. `group.size` is a power of two."""
    for tensor in map(Tensor.detach, tensors):
        terms = list(collectives.allgather(tensor[None], group=group).double())
        while len(terms) > 1:
            pairs = zip(terms[::2], terms[1::2], strict=True)
            terms = [_compute_term(a, b) + _compute_term(b, a) for a, b in pairs]
        tensor.copy_(terms[0])


def _compute_term(a: Tensor, b: Tensor) -> Tensor:
    """Returns `(1 - a·b / (2|a|²)) a`."""
    squared_norm = a.square().sum()
    return a * (1 - (a * b).sum() / (2 * squared_norm)) if squared_norm else a
