"""Fails when torch changes the private names that nbdist.compat.torch_storage relies on."""

import pytest
import torch

from nbdist.compat.torch_storage import (
    create_typed_storage,
    get_non_persistent_buffer_names,
    get_untyped_storage,
)


@pytest.mark.filterwarnings("error")
def test_pickled_tensor_is_rebuilt_from_typed_storage_without_copy_or_warning():
    tensor = torch.arange(3.0)
    rebuild_tensor, (storage, *arguments) = tensor.__reduce_ex__(5)
    untyped_storage = get_untyped_storage(storage)
    assert type(untyped_storage) is torch.UntypedStorage
    assert type(storage).__module__ == type(untyped_storage).__module__ == "torch.storage"
    assert get_untyped_storage(untyped_storage) is untyped_storage
    rebuilt = rebuild_tensor(create_typed_storage(untyped_storage, tensor.dtype), *arguments)
    assert rebuilt.data_ptr() == tensor.data_ptr()
    assert rebuilt.equal(tensor)


def test_non_persistent_buffer_names():
    module = torch.nn.BatchNorm1d(1)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert get_non_persistent_buffer_names(module) == {"cache"}
