"""The private names that `compat.torch_data_loader` uses."""

import pytest
from torch.utils.data import DataLoader, dataloader


@pytest.mark.filterwarnings("ignore:.*fork")
def test_loader_keeps_persistent_workers_in_its_iterator():
    loader = DataLoader([1], num_workers=1, persistent_workers=True, multiprocessing_context="fork")
    iterator = iter(loader)
    assert loader._iterator is iterator
    assert type(iterator) is dataloader._MultiProcessingDataLoaderIter
    assert {"_reset", "_next_data"} <= vars(type(iterator)).keys()
    iterator._shutdown_workers()
    assert [worker.is_alive() for worker in iterator._workers] == [False]
