"""What `nbdist.compat.torch_groups` and its callers assume about torch's process groups."""

import inspect

import torch
import torch.distributed as dist

from nbdist.compat import torch_groups


def test_group_helper_has_expected_parameters():
    parameters = inspect.signature(dist.distributed_c10d._new_process_group_helper).parameters
    expected = {
        "group_size",
        "group_rank",
        "global_ranks_in_group",
        "backend",
        "store",
        "group_name",
    }
    assert expected <= parameters.keys()


def test_backend_names_are_resolved():
    assert torch_groups.list_backend_names("GLOO") == {"gloo"}
    assert torch_groups.list_backend_names("cpu:gloo,cuda:nccl") == {"gloo", "nccl"}


def test_reserved_name_is_skipped(process_group):
    torch_groups.reserve_group_name("7")
    assert dist.new_group().group_name == "8"


def test_hooks_survive_reconnection(process_group):
    events = []
    torch_groups.register_call_hooks(
        process_group,
        lambda call: events.append((call.name.name, call.root)),
        lambda call: events.append((call.async_op, isinstance(call.work, dist.Work))),
    )
    [backend] = torch_groups.list_backends(process_group)
    assert backend.supports_reconfigure
    torch_groups.reconnect_backend(backend, 5, [backend.get_reconfigure_handle()])
    dist.broadcast(torch.ones(1), 0)
    assert events == [("BROADCAST", 0), (False, True)]
