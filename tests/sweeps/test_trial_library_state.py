"""A trial's changes are undone where Python's attributes do not show them."""

import numpy as np
import pytest

import nbdist
from nbdist.serialization.rows import split_rows
from nbdist.sweeps.api import Cell

LIBRARY_STATE = """
import matplotlib, numpy as np, pandas as pd, sklearn, tokenizers, torch

array, borrowed = np.zeros((1000, 500))[:, 1:], torch.from_numpy(np.zeros(500_000))
frame = pd.DataFrame({"number": [1.0, 2.0], "tokens": [[1], [2]]})
tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
tokenizer.enable_padding(length=4)

class ScaledData:
    def __len__(self): return 1
    def __getitem__(self, index): return scale

scale = 0
loader = torch.utils.data.DataLoader(
    ScaledData(), num_workers=1, persistent_workers=True, multiprocessing_context="fork"
)
workers = iter(loader)
list(workers)

def describe_state():
    return repr([
        array.sum(), borrowed.sum(), frame, tokenizer.to_str(), sklearn.get_config(),
        matplotlib.rcParams["lines.linewidth"],
    ])

initial_state = describe_state()
"""
LIBRARY_TRIAL = """
assert describe_state() == initial_state
torch.asarray(array)[7, 3] = borrowed.data[7] = borrowed.numpy()[9] = scale
torch.asarray(frame["number"].values).add_(scale)
frame["tokens"][0].append(scale)
if scale == 1:
    tokenizer.add_tokens(["b"])
tokenizer.enable_truncation(scale), tokenizer.no_padding()
matplotlib.rcParams["lines.linewidth"] = 9
sklearn.set_config(working_memory=scale)
[batch.item() for batch in loader]
"""


@pytest.mark.slow
def test_hidden_state_of_libraries_is_restored(module_cluster):
    cluster = module_cluster.options(ranks=[0])
    cluster.execute(LIBRARY_STATE)
    cell = Cell(LIBRARY_TRIAL, number=1, on_finish=lambda *_: None)
    runs = nbdist.run_sweep(cell, {"scale": [1, 2]}, cluster=cluster).runs
    assert [run.traceback or run.result for run in runs] == [[1], [2]]
    cluster.execute("assert describe_state() == initial_state and iter(loader) is workers")
    cluster.execute("del loader, workers")


@pytest.mark.slow
@pytest.mark.parametrize("writer_index", [0, 30])
def test_change_of_many_or_large_tensors_reaches_no_other_item(module_cluster, writer_index):
    import torch

    def update_tensors(index):
        state = rows[5].item(), rows[6].requires_grad, torch.from_numpy(table)[7].item()
        if index == writer_index:
            rows[5].add_(1)
        if index == writer_index + 20:
            rows[6].requires_grad_()
        if index == writer_index + 40:
            torch.from_numpy(table)[7] = 1
        return state

    rows, table = [torch.zeros(1) for _ in range(600)], np.zeros(200_000)
    results = module_cluster.options(ranks=[0]).map(update_tensors, range(100))
    assert results == [(0, False, 0)] * 100


@pytest.mark.slow
def test_rows_of_a_tensor_travel_without_the_other_rows(module_cluster):
    import torch

    def describe_row(row):
        return row.untyped_storage().nbytes(), table[1]

    table = torch.arange(6, dtype=torch.uint8).reshape(3, 2)
    [(byte_count, row)] = module_cluster.options(ranks=[0]).map(describe_row, table[:1])
    assert (byte_count, row.untyped_storage().nbytes(), row.tolist()) == (2, 2, [2, 3])
    sparse_parts = split_rows(table.to_sparse(), 2)
    assert [part.to_dense().tolist() for part in sparse_parts] == [[[0, 1], [2, 3]], [[4, 5]]]
    with pytest.raises(TypeError, match="name must be the name of a variable"):
        module_cluster.gather(table)
