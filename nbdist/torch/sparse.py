"""Reductions of sparse tensors, which are sent as their indices and values."""

import torch
from torch import Tensor, nn

from nbdist.collectives import allgather, allreduce
from nbdist.collectives.group import Group


def find_sparse_parameter_ids(model: nn.Module | None) -> set[int]:
    """Returns the `id` of each parameter that only sparse embeddings use."""
    sparse_ids: set[int] = set()
    dense_ids: set[int] = set()
    for module in model.modules() if model is not None else ():
        is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        (sparse_ids if is_sparse else dense_ids).update(map(id, module.parameters(recurse=False)))
    return sparse_ids - dense_ids


def average_sparse_gradient(
    gradient: Tensor | None, parameter: Tensor, group: Group
) -> Tensor | None:
    """Returns the mean of `gradient` over `group`, in which None counts as zero.

    The result is dense if any rank's gradient is, and None if every rank's is.
    """
    layout = (0, False) if gradient is None else (gradient.sparse_dim(), not gradient.is_sparse)
    sparse_dim, is_dense = allreduce(layout, "max", group=group)
    if is_dense:
        dense = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
        return allreduce(dense, "mean", group=group)  # type: ignore[no-any-return]
    if not sparse_dim:
        return None
    if gradient is None:
        indices = parameter.new_empty(sparse_dim, 0, dtype=torch.long)
        values = parameter.new_empty(0, *parameter.shape[sparse_dim:])
        gradient = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
    return sum_sparse(gradient, group.active_subgroup) / group.active_subgroup.size


def sum_sparse(tensor: Tensor, group: Group) -> Tensor:
    """Returns the coalesced sum of a sparse COO `tensor` over `group`."""
    tensor = tensor.detach().coalesce()
    indices, values = allgather((tensor.indices().T, tensor.values()), group=group)
    total = torch.sparse_coo_tensor(indices.T, values, tensor.shape, check_invariants=True)
    return total.coalesce()
