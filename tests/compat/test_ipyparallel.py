"""What nbdist.compat.ipyparallel and ipyparallel_engine assume about ipyparallel and ipykernel."""

import inspect

import pytest
from ipykernel.kernelbase import Kernel
from ipyparallel import Client
from ipyparallel.engine.app import IPEngine


@pytest.mark.parametrize(
    ("base_class", "fragments"),
    [
        (
            Client,
            [
                "self._control_stream = ZMQStream(",
                "self._mux_stream = ZMQStream(",
                "self._io_loop = ",
                "on_recv(self._dispatch_iopub, copy=False)",
                "self.activate()",
            ],
        ),
        (
            IPEngine,
            [
                "async def _start(self)",
                "self.start_heartbeat(",
                "self.init_signal()",
                "self.restore_output()",
                "self.redirect_output(iopub_socket)",
            ],
        ),
        (
            Kernel,
            [
                "self._publish_status(",
                "self.pre_handler_hook()",
                "self.post_handler_hook()",
                "self.shell_handlers.get(",
                "self.control_handlers.get(",
            ],
        ),
    ],
)
def test_library_still_uses_overridden_names(base_class, fragments):
    """An override of a name that the library no longer uses would silently have no effect."""
    source = inspect.getsource(base_class)
    assert [fragment for fragment in fragments if fragment not in source] == []


def test_engine_has_no_heartbeat_thread_or_replay_history(two_rank_cluster):
    two_rank_cluster.execute("""
        import gc
        from ipyparallel.controller.heartmonitor import Heart
        assert not any(type(value) is Heart for value in gc.get_objects())
        assert not get_ipython().kernel.session.digest_history_size
    """)
