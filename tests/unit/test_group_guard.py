"""`GroupGuard`'s hooks, on a mock of a group that has both Gloo and a device's library."""

from types import SimpleNamespace
from unittest import mock

from nbdist.engine.torch_groups import guard as guard_module


def create_reduce_scatter_call(op_id, is_cpu):
    return SimpleNamespace(
        name=SimpleNamespace(name="REDUCE_SCATTER"),
        op_id=op_id,
        root=-1,
        async_op=True,
        input_tensors=[SimpleNamespace(is_cpu=is_cpu)],
        work=mock.Mock(),
    )


def test_interleaved_hooks_await_only_device_reduce_scatter(monkeypatch):
    monkeypatch.setattr(guard_module, "barrier", mock.Mock())
    monkeypatch.setattr(guard_module, "_guards", set())
    monkeypatch.setattr(guard_module.torch_groups, "list_backends", lambda _: [mock.Mock()])
    process_group, members = mock.Mock(), mock.Mock()
    members.host.rank = members.host.state_table.job_id = 0
    guard = guard_module.GroupGuard(process_group, [0, 1], members, None, set(), mock.Mock())
    device_call, gloo_call = calls = [
        create_reduce_scatter_call(0, is_cpu=False),
        create_reduce_scatter_call(1, is_cpu=True),
    ]
    for register_hook in process_group.register_pre_hook, process_group.register_post_hook:
        for call in calls:  # as from two threads
            register_hook.call_args.args[1](call)
    guard.wait_for_collectives()
    device_call.work.wait.assert_called_once()
    gloo_call.work.is_completed.assert_not_called()  # it would never be true
