import torch

from nbdist.compat import torch_copy_on_write as copy_on_write


def test_a_lazy_clone_detects_and_undoes_a_write():
    tensor = torch.zeros(4)
    view, address = tensor[2:], tensor.data_ptr()
    clone = copy_on_write.clone_lazily(tensor)
    assert view.sum() == 0
    assert copy_on_write.is_copy_on_write(tensor)
    view.data += 1
    assert not copy_on_write.is_copy_on_write(tensor)
    copy_on_write.swap_memory(tensor, clone)
    assert (view.tolist(), tensor.data_ptr()) == ([0, 0], address)


def test_clearing_the_hook_attributes_removes_the_hooks():
    tensor, calls = torch.zeros((), requires_grad=True), []
    tensor.register_hook(calls.append)
    tensor.register_post_accumulate_grad_hook(calls.append)
    for name in copy_on_write.HOOK_ATTRIBUTES:
        getattr(tensor, name).clear()
    tensor.backward()
    assert not calls
