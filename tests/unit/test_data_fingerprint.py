"""Fingerprints differ if and only if the samples do. An argument stands for the rank."""

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, StackDataset, Subset, TensorDataset

from nbdist.torch.data_fingerprint import clear_cached_fingerprints, compute_data_fingerprint


class CustomDataset(Dataset):
    def __init__(self, samples, **attributes):
        self.samples = samples
        vars(self).update(attributes)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        raise AssertionError("a fingerprint must not load a sample")


def permute(seed, length=50):
    return torch.randperm(length, generator=torch.Generator().manual_seed(seed))


def create_table():
    import datasets

    return datasets.Dataset.from_dict({"text": list("abcdefghij"), "ids": [[i] for i in range(10)]})


def create_cycle(rank):
    data = CustomDataset(permute(0), rank=rank)
    data.parent = data
    return data


def slow(function):
    return pytest.param(function, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "create_data",
    [
        lambda rank: range(10 + rank),
        lambda rank: permute(rank).numpy(),
        lambda rank: permute(rank).bfloat16(),
        lambda rank: permute(rank, 200_000).float().view(2, -1).T,
        lambda rank: TensorDataset(
            permute(0), torch.eye(50) + rank * torch.eye(50)[:, :1] * permute(0).eq(0)
        ),
        lambda rank: Subset(range(10**6), permute(rank, 10**5).tolist()),
        lambda rank: Subset(Subset(range(50), permute(rank)), range(5)),
        lambda rank: ConcatDataset([range(3), TensorDataset(permute(rank))]),
        lambda rank: StackDataset(x=TensorDataset(permute(rank))),
        lambda rank: [{"ids": [i, 1], "label": 0} for i in permute(rank).tolist()],
        lambda rank: [(x, 0) for x in permute(rank, 5000).float()[:, None]],
        lambda rank: CustomDataset([f"/data/{i}.png" for i in permute(rank)]),
        lambda rank: CustomDataset(Subset(CustomDataset(range(50)), permute(rank)[:40])),
        slow(lambda rank: create_table().train_test_split(0.3, seed=rank)["train"]),
        slow(lambda rank: create_table().to_pandas().sample(5, random_state=rank)),
    ],
)
def test_fingerprint_depends_on_samples(create_data):
    first, same, other = (compute_data_fingerprint(create_data(rank)) for rank in (0, 0, 1))
    assert (first.matches_fingerprint(same), first.matches_fingerprint(other)) == (True, False)


@pytest.mark.parametrize(
    "create_data",
    [
        lambda rank: permute(0) * (1 + rank * 1e-6),
        lambda rank: torch.tensor([1, float("nan"), float("inf")]),
        lambda rank: torch.eye(3).to_sparse(),
        lambda rank: torch.ones(1, requires_grad=True).expand(10**6, 10**6),
        lambda rank: np.array([object(), None]),
        lambda rank: [],
        lambda rank: CustomDataset([f"/scratch/{rank}/{i}.png" for i in range(9)]),
        lambda rank: CustomDataset(
            range(9), rank=rank, log=[rank], cache=[rank] * 9, scale=torch.tensor(rank)
        ),
        lambda rank: CustomDataset(range(9), loaded=[7] * rank + [None] * (9 - rank)),
        create_cycle,
        slow(lambda rank: create_table().map(lambda row: row, new_fingerprint=f"random{rank}")),
    ],
)
def test_fingerprint_ignores_everything_else(create_data):
    assert compute_data_fingerprint(create_data(0)).matches_fingerprint(
        compute_data_fingerprint(create_data(1))
    )


def test_counters_inside_dataset_are_read_once():
    data = CustomDataset(range(9), access_counts=np.zeros(9))
    first = compute_data_fingerprint(data)
    data.access_counts[3] += 1
    assert first.matches_fingerprint(compute_data_fingerprint(data))
    clear_cached_fingerprints()
    assert not first.matches_fingerprint(compute_data_fingerprint(data))
