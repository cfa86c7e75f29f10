"""Puts the ranks' predictions for their shards back into the order of the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from nbdist.collectives import allgather_object
from nbdist.collectives.group import Group
from nbdist.serialization.rows import concatenate_rows, count_rows, has_default_labels, select_rows


def gather_in_data_order(
    predictions: Any, indices: Sequence[int] | None, data_length: int, group: Group
) -> Any:
    """A collective. `indices` are those of this rank's latest pass, or None if it made none.

    The checks follow the exchange, so that all ranks raise the same error.
    """
    if isinstance(predictions, Tensor):
        predictions = predictions.detach()
    gathered = allgather_object((indices, predictions), group=group)
    for rank, (rank_indices, part) in zip(group.ranks, gathered, strict=True):
        if rank_indices is None:
            raise ValueError(
                f"gather_predictions needs a complete pass of this sampler, but rank {rank} has "
                "made none. Call it after the loop over the loader."
            )
        if (row_count := count_rows(part, f"predictions on rank {rank}")) != len(rank_indices):
            raise ValueError(
                f"rank {rank} has {row_count} predictions for the {len(rank_indices)} samples of "
                "its latest pass. Pass one for each sample: join batches with torch.cat, and do "
                "not use drop_last=True."
            )
    all_indices = np.concatenate([rank_indices for rank_indices, _ in gathered])
    unique_indices, first_rows = np.unique(all_indices, return_index=True)
    if len(unique_indices) != data_length:
        raise ValueError(
            f"the ranks' latest passes covered {len(unique_indices)} of {data_length} samples. "
            "Make one complete pass on every rank, with the same seed and epoch."
        )
    parts = {rank: part for rank, (_, part) in zip(group.ranks, gathered, strict=True)}
    rows = select_rows(concatenate_rows(parts, "predictions"), first_rows)
    # pandas aligns by label, and positions within a shard would attach rows to the wrong samples.
    if data_length and all(has_default_labels(part) for part in parts.values() if len(part)):
        return rows.reset_index(drop=True)
    return rows
