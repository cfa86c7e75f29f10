"""Patches and private names of `multiprocessing`, which has no hooks for how it starts workers."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import context, process, reduction, resource_sharer, spawn
from types import SimpleNamespace
from typing import Any

from nbdist.system.import_hook import call_after_import
from nbdist.system.method_hooks import call_before_method

_MAX_SOCKET_DIRECTORY_BYTES = 107 - len("/sock-") - 12
_get_original_preparation_data = spawn.get_preparation_data


def set_reducer_override(reduce_value: Callable[[Any], Any]) -> None:
    """Applies `reduce_value` to everything that is pickled for another process."""
    pickler_class: Any = reduction.ForkingPickler
    pickler_class.reducer_override = staticmethod(reduce_value)


def get_registered_reducer(cls: type) -> Callable[[Any], Any] | None:
    """The reducer that `ForkingPickler.register` was given, such as that of a `Connection`."""
    reducers: dict[type, Callable[[Any], Any]] = vars(reduction.ForkingPickler)["_extra_reducers"]
    return reducers.get(cls)


def is_pickling_new_process() -> bool:
    """Whether this thread pickles the `Process` that it is starting, and not a later message."""
    return context.get_spawning_popen() is not None


@contextmanager
def allow_inheritance() -> Iterator[None]:
    """Lets locks, queues and shared values be pickled for a process that may already run."""
    previous_popen = context.get_spawning_popen()
    popen: Any = SimpleNamespace(duplicate_for_child=int, DupFd=resource_sharer.DupFd)
    context.set_spawning_popen(popen)
    try:
        yield
    finally:
        context.set_spawning_popen(previous_popen)


def call_before_process_start(callback: Callable[[], None]) -> None:
    call_before_method("multiprocessing.process:BaseProcess.start", lambda _: callback())


def edit_preparation_data(edit: Callable[[dict[str, Any]], None]) -> None:
    """Calls `edit` on the dict that a new interpreter unpickles before its `Process`."""

    def get_preparation_data(name: str) -> dict[str, Any]:
        data = _get_original_preparation_data(name)
        edit(data)
        return data

    spawn.get_preparation_data = get_preparation_data


def set_socket_directory(directory: os.PathLike[str]) -> None:
    """Replaces the `pymp-*` directory, which a killed process leaves behind, if sockets fit."""
    if len(os.fsencode(directory)) <= _MAX_SOCKET_DIRECTORY_BYTES:
        vars(process.current_process())["_config"].setdefault("tempdir", os.fspath(directory))


def call_on_process_exit(callback: Callable[[int, int], None]) -> None:
    """Calls `callback(pid, exit_code)` when a poll first finds that a child has exited."""

    def patch_module(module: Any) -> None:
        original_poll = module.Popen.poll

        def poll(self: Any, *args: Any, **kwargs: Any) -> Any:
            was_running = self.returncode is None
            exit_code = original_poll(self, *args, **kwargs)
            if was_running and exit_code is not None:
                callback(self.pid, exit_code)
            return exit_code

        module.Popen.poll = poll

    call_after_import("multiprocessing.popen_fork", patch_module)  # spawn inherits this `poll`
    call_after_import("multiprocessing.popen_forkserver", patch_module)


def call_on_queue_error(callback: Callable[[Exception], None]) -> None:
    """Calls `callback(error)` when a `Queue` drops an item that it could not pickle."""

    def patch_module(queues: Any) -> None:
        print_error = queues.Queue._on_queue_feeder_error

        def handle_error(error: Exception, item: Any) -> None:
            print_error(error, item)
            callback(error)

        queues.Queue._on_queue_feeder_error = staticmethod(handle_error)

    call_after_import("multiprocessing.queues", patch_module)


def fail_pool_tasks_on_exit(create_error: Callable[[int, int], Exception | None]) -> None:
    """Fails a `Pool`'s pending tasks if `create_error(pid, exit_code)` gives an error for a worker.

    A pool replaces a dead worker, and waits forever for the result of its task.
    """

    def patch_module(module: Any) -> None:
        pool_class = module.Pool
        original_handle_workers = pool_class._handle_workers.__func__

        def handle_workers(cls: Any, pending_results: dict[int, Any], *args: Any) -> None:
            def join_and_replace_workers(*arguments: Any) -> None:
                workers = list(arguments[3])
                cls._maintain_pool(*arguments)
                for worker in workers:
                    if worker.exitcode and (error := create_error(worker.pid, worker.exitcode)):
                        _fail_results(pending_results, error)

            overrides = {"_maintain_pool": staticmethod(join_and_replace_workers)}
            original_handle_workers(type(cls.__name__, (cls,), overrides), pending_results, *args)

        pool_class._handle_workers = classmethod(handle_workers)

    call_after_import("multiprocessing.pool", patch_module)


def _fail_results(pending_results: dict[int, Any], error: Exception) -> None:
    for job, result in list(pending_results.items()):
        with suppress(KeyError):  # it has just finished
            del pending_results[job]
            if hasattr(result, "_items"):  # an iterator of `imap`
                with result._cond:
                    result._items.append((False, error))
                    result._length = result._index
                    result._cond.notify()
            else:
                result._success, result._value = False, error
                result._event.set()
                if result._error_callback:
                    result._error_callback(error)
