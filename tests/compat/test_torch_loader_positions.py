"""The private names that `compat/torch_loader_positions.py` uses."""

import pytest
from torch.utils.data import DataLoader

from nbdist.compat.torch_loader_positions import get_batch_count, skip_batches


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "multiprocessing_context": "fork"}])
def test_skipped_batches_are_counted(options):
    iterator = iter(DataLoader(range(8), batch_size=2, **options))
    skip_batches(iterator, 2)
    assert next(iterator).tolist() == [4, 5]
    assert get_batch_count(iterator) == 3
    assert len(list(iterator)) == 1
