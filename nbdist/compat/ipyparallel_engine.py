"""Overrides of ipyparallel's engine, and patches of the ipykernel kernel inside it."""

from collections.abc import Callable
from typing import Any

from ipyparallel.engine.app import IPEngine


class EmbeddedEngine(IPEngine):  # type: ignore[misc]
    """An engine that leaves output capture, signals and liveness checks to its caller."""

    _is_serving = False

    def serve(self, set_up_kernel: Callable[[Any], None]) -> None:
        """Calls `set_up_kernel(kernel)`, then handles messages until `self.loop` is stopped.

        It replaces `start`, which returns when a task raises `KeyboardInterrupt` or `SystemExit`,
        because asyncio then stops its loop. A cell must not end the engine in that way.
        """
        self._set_up_kernel = set_up_kernel
        startup = self.loop.asyncio_loop.create_task(self._start())
        startup.add_done_callback(lambda _: startup.exception() and self.loop.stop())
        while True:
            try:
                self.loop.start()
                break
            except KeyboardInterrupt, SystemExit:
                if not self._is_serving:
                    raise
        if startup.done():
            startup.result()

    def start_heartbeat(self, *_: object) -> None:
        """Disabled: the rank monitor reports a death at once, and never for a busy rank."""

    def init_signal(self) -> None:
        """Disabled: a fork would inherit the handler, and ignore a process pool's SIGTERM."""

    def restore_output(self) -> None:
        """Disabled, since the engine has not redirected the output."""

    def redirect_output(self, _socket: object) -> None:
        """The engine's last step before it serves, and the first at which it has a kernel."""
        self.log.disabled = True  # its messages would be captured as the rank's output
        self.session.metadata = {"engine": self.ident}  # ipyparallel omits this from displays
        self.session.digest_history_size = 0  # replay protection, needless on a private socket
        # Busy and idle statuses have no subscriber, and would slow every message.
        self.kernel._publish_status = lambda *_, **__: None
        _publish_without_thread_sockets(self.kernel.iopub_socket)
        self._set_up_kernel(self.kernel)
        self._is_serving = True


def _publish_without_thread_sockets(iopub: Any) -> None:
    """ipykernel opens a socket at a thread's first message, which fails without descriptors."""

    def schedule_call(function: Callable[[], object]) -> None:
        if iopub.thread.is_alive():
            iopub.io_loop.add_callback(function)
        else:  # in a fork, or at exit
            function()

    iopub.schedule = schedule_call


def register_buffer_handler(
    kernel: Any, message_type: str, handle_buffer: Callable[[Any], object]
) -> None:
    """Passes the first buffer of each `message_type` on the shell or control channel to a handler.

    The kernel awaits the handler's result if that is awaitable. ipykernel has no public API for
    adding a message type to an existing kernel.
    """

    def handle_message(_stream: object, _identity: object, message: dict[str, Any]) -> object:
        return handle_buffer(message["buffers"][0])

    kernel.shell_handlers[message_type] = kernel.control_handlers[message_type] = handle_message


def replace_sigint_hooks(kernel: Any, install_handler: Callable[[], None]) -> None:
    """Calls `install_handler` around each shell message, where ipykernel installs its own."""
    kernel.pre_handler_hook = kernel.post_handler_hook = install_handler
