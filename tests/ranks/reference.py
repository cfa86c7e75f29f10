"""Compares training on the ranks with one process on the combined batch."""

from contextlib import nullcontext
from unittest import mock

import torch

import nbdist
from nbdist.torch.optim.reducer import GradientReducer


def assert_matches_reference(cluster, train_model, **tolerances):
    """Compares the tensors that `train_model(wrap_optimizer, ranks)` returns.

    They must be close to the reference's, and bitwise equal between ranks.
    """
    first_result, *other_results = cluster.run(
        lambda: train_model(nbdist.torch.DistributedOptimizer, [nbdist.rank()])
    )
    reference = train_model(lambda inner, *_, **__: inner, range(cluster.size))
    torch.testing.assert_close(first_result, reference, **tolerances)
    for other_result in other_results:
        torch.testing.assert_close(other_result, first_result, rtol=0, atol=0)
    return first_result, reference


def use_flat_buckets(is_flat=True):
    """Returns a context whose new optimizers use the buckets of several hosts."""
    if not is_flat:
        return nullcontext()
    return mock.patch.object(GradientReducer, "_supports_in_place", return_value=False)
