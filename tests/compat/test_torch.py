"""Each test fails if torch changes a private name or behaviour that `compat.torch` relies on."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from nbdist.compat import torch as compat
from nbdist.compat.torch_copy_on_write import clone_lazily
from nbdist.core import BFLOAT16, view_tensors


def test_disable_dynamo_hides_function_from_compiler():
    @compat.disable_dynamo
    def is_traced():
        return torch.compiler.is_dynamo_compiling()

    @torch.compile(backend="eager")
    def get_tracing_flags(x):
        return x + 1, torch.compiler.is_dynamo_compiling(), is_traced()

    assert get_tracing_flags(torch.ones(1))[1:] == (True, False)


def test_copy_tensors_copies_and_converts_dtypes():
    targets = torch.zeros(2), torch.zeros(1, dtype=torch.half)
    compat.copy_tensors(targets, (torch.ones(2), torch.full([1], 2.0)))
    assert [target.tolist() for target in targets] == [[1, 1], [2]]


def test_batch_norm_base_covers_all_batch_norms_and_checks_input():
    class RejectingNorm(compat.BatchNormBase):
        def _check_input_dim(self, input):
            raise ValueError("checked")

    for layer_class in nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm:
        assert issubclass(layer_class, compat.BatchNormBase)
    assert not issubclass(nn.InstanceNorm1d, compat.BatchNormBase)
    with pytest.raises(ValueError, match="checked"):
        RejectingNorm(1).eval()(torch.ones(2, 1))


@pytest.mark.parametrize("is_nested", [False, True])
def test_current_autograd_node_identifies_nested_pass(is_nested):
    layer, x, nodes = nn.Linear(1, 1), torch.ones(1, requires_grad=True), []

    def record_node():
        nodes.append(compat.get_current_autograd_node())

    layer.weight.register_post_accumulate_grad_hook(
        lambda _: torch.autograd.graph.queue_callback(record_node)
    )
    (checkpoint(layer, x, use_reentrant=True) if is_nested else layer(x)).backward()
    assert [node is not None for node in nodes] == [is_nested]


def test_post_accumulate_grad_hooks_are_countable():
    parameter = nn.Parameter(torch.zeros(1))
    assert compat.get_post_accumulate_grad_hooks(parameter) is None
    handles = [parameter.register_post_accumulate_grad_hook(print) for _ in range(2)]
    assert len(compat.get_post_accumulate_grad_hooks(parameter)) == 2
    handles[0].remove()
    assert len(compat.get_post_accumulate_grad_hooks(parameter)) == 1


def test_reference_count_detects_kept_gradient():
    parameter, views = nn.Parameter(torch.zeros(1)), [torch.zeros(1)]

    def count_references():
        return compat.get_tensor_reference_count(views[0])

    baseline = count_references()
    parameter.grad = views[0]
    kept_gradient, parameter.grad = parameter.grad, None
    assert count_references() > baseline
    del kept_gradient
    assert count_references() == baseline


def test_version_rises_with_in_place_operation():
    tensor = torch.zeros(2)
    version = compat.get_tensor_version(tensor)
    tensor[0] = 1
    assert compat.get_tensor_version(tensor) > version


def test_storage_use_counter_detects_aliases():
    tensor = torch.zeros(2)
    count_uses = compat.create_storage_use_counter(tensor)
    baseline = count_uses()
    for create_alias in torch.Tensor.detach, torch.Tensor.numpy, lambda tensor: tensor[0]:
        alias = create_alias(tensor)
        assert count_uses() > baseline
        del alias
        assert count_uses() == baseline


def create_scaled_gradient(fused=False):
    """Returns a scaler, an optimizer and its parameter, after a backward pass."""
    scaler, parameter = torch.amp.GradScaler("cpu"), nn.Parameter(torch.zeros(1))
    scaler.scale(parameter.sum()).backward()
    return scaler, torch.optim.SGD([parameter], 1, fused=fused), parameter


class RecordingWrapper(compat.GradScalerHookMixin):
    """Records the hook's arguments, and the gradient at the time of each call."""

    def __init__(self, optimizer):
        self.optimizer, self.calls = optimizer, []
        self.param_groups, self.step = optimizer.param_groups, optimizer.step

    def _prepare_scaled_step(self, scaler, is_fused):
        self.calls.append((scaler, is_fused, self.param_groups[0]["params"][0].grad.item()))
        return False


@pytest.mark.parametrize("fused", [False, True])
def test_scaler_hook_runs_once_before_unscaling(fused):
    scaler, optimizer, parameter = create_scaled_gradient(fused)
    wrapper = RecordingWrapper(optimizer)
    scaler.step(wrapper)
    assert wrapper.calls == [(scaler, fused, scaler.get_scale())]
    assert parameter.item() == -1
    assert wrapper._step_supports_amp_scaling is False
    assert wrapper.calls[1][0] is None


def test_mark_scaler_overflow_skips_unscaled_step():
    scaler, optimizer, parameter = create_scaled_gradient()
    scaler.unscale_(optimizer)
    compat.mark_scaler_overflow(scaler, id(optimizer))
    scaler.step(optimizer)
    scaler.update()
    assert (parameter.item(), scaler.get_scale()) == (0, 2**15)


def test_discard_scaler_step_makes_next_step_unscale():
    scaler, optimizer, parameter = create_scaled_gradient()
    scaler.unscale_(optimizer)
    compat.discard_scaler_step(scaler, id(optimizer))
    optimizer.zero_grad()
    scaler.scale(parameter.sum()).backward()
    scaler.step(optimizer)
    assert parameter.item() == -1


@pytest.mark.parametrize("method", ["register_step_pre_hook", "register_step_post_hook"])
def test_has_step_hooks_detects_registration_and_removal(method):
    optimizer = torch.optim.SGD([torch.ones(1)])
    with getattr(optimizer, method)(print):
        assert compat.has_step_hooks(optimizer)
    assert not compat.has_step_hooks(optimizer)


def test_count_storage_uses_detects_aliases():
    layer, shared = nn.Linear(2, 2), torch.ones(2)
    layer(shared).sum().backward()
    assert compat.count_storage_uses([layer.weight.grad, layer.bias.grad]) == [1, 1]
    assert compat.count_storage_uses([shared.detach()]) == [2]


def test_is_tensor_view_excludes_gradients_that_reuse_memory():
    weight, output_gradient = torch.ones(2, 2, requires_grad=True), torch.ones(4)
    weight.view(-1).backward(output_gradient)
    assert weight.grad.data_ptr() == output_gradient.data_ptr()
    assert not compat.is_tensor_view(weight.grad)
    assert compat.is_tensor_view(output_gradient.view(2, 2))


def test_dlpack_exchange_table_gives_writable_views():
    tensor = torch.arange(12.0).view(3, 4)[1:].T
    backup, values = clone_lazily(tensor), tensor.tolist()
    array, bfloat16_array = view_tensors([tensor, nn.Parameter(torch.ones(1).bfloat16())])
    assert (array.tolist(), bfloat16_array.dtype) == (values, BFLOAT16)
    array[...] = 0
    assert (tensor.any(), backup.tolist()) == (False, values)
    for unsupported in tensor.to_sparse(), tensor.to("meta"), tensor.long(), tensor.cfloat():
        assert view_tensors([unsupported]) is None
