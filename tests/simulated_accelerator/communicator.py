"""The transport of simccl: ordered messages over Unix sockets, with NCCL's failure behaviour."""

import functools
import os
import pickle
import queue
import secrets
import socket
import sys
import threading
import time
from contextlib import suppress

import torch
import torch.distributed as dist

from . import device

_POLL_INTERVAL_SECONDS = 0.005
_WATCHDOG_INTERVAL_SECONDS = 0.1


def start_thread(function, *args):
    threading.Thread(target=function, args=args, name="simccl", daemon=True).start()


class Work(dist.Work):
    """A call of `function`, whose `result` is the tensors that it writes."""

    def __init__(self, function, tensors=()):
        super().__init__()
        self.start_time = time.monotonic()
        self._function, self._tensors, self._error = function, list(tensors), None
        self._completion = torch.futures.Future()

    def run_function(self):
        """Returns a function that completes this work without holding a reference to it."""
        try:
            self._function()
        except Exception as error:
            self._error = f"simccl error: {error}"
        self._function = None
        return functools.partial(self._completion.set_result, None)

    def is_completed(self):
        return self._completion.done()

    def wait(self, timeout=None):
        self._completion.wait()  # in C++, so that signal handlers do not run
        if self._error:
            raise dist.DistBackendError(self._error)
        return True

    def result(self):
        return self._tensors

    def get_future(self):
        # The callbacks get their own thread, because they may wait for a later collective.
        trigger = torch.futures.Future()
        # C++ sees a failure only if a callback raises it; `set_exception` stores a value.
        future = trigger.then(lambda _: self.wait() and self._tensors)
        if self.is_completed():
            trigger.set_result(None)
        else:
            self._completion.add_done_callback(lambda _: start_thread(trigger.set_result, None))
        return future


class Communicator:
    """One rank's endpoint. A missing or dead peer blocks its operations until `abort`.

    Args:
        rank: The rank in the group.
        size: The group's size.
        device_index: The device whose tensors it takes.
        options: The watchdog reads `_timeout` from it.
    """

    def __init__(self, rank, size, device_index, options):
        self.device_index = device_index
        self._rank, self._options = rank, options
        name = f"simccl-{secrets.token_hex(8)}"
        self.handle = f"{name} {device.get_device_properties(device_index).uuid}"
        self.peer_handles = {rank: self.handle}
        self._inboxes = {
            (peer, is_collective): queue.SimpleQueue()
            for peer in range(size)
            for is_collective in (False, True)
        }
        self._connections, self._work_queues, self._pending_works = {}, {}, set()
        self._lock, self._aborted = threading.RLock(), threading.Event()
        self._sockets = [socket.create_server(f"\0{name}", family=socket.AF_UNIX)]
        start_thread(self._accept_connections, self._sockets[0])
        start_thread(self._run_watchdog)

    def connect_peers(self, peers, store):
        """Blocks until `peers` have arrived. Neither a signal nor `abort` ends the wait."""

        def fetch_handles():
            store.set(str(self._rank), self.handle)
            while not store.check([str(peer) for peer in missing]):
                time.sleep(_POLL_INTERVAL_SECONDS)
            self.peer_handles |= {peer: store.get(str(peer)).decode() for peer in missing}

        self._raise_if_aborted()
        if missing := [peer for peer in peers if peer not in self.peer_handles]:
            work = Work(fetch_handles)
            start_thread(lambda: work.run_function()())
            work.wait()
        uuids = {peer: handle.split()[1] for peer, handle in self.peer_handles.items()}
        if len(set(uuids.values())) < len(uuids):
            raise dist.DistBackendError(f"simccl error: Duplicate GPU detected; uuids={uuids}")

    def submit_work(self, work, queue_name):
        """Runs `work` after the earlier ones of the same queue."""
        with self._lock:
            self._raise_if_aborted()
            if queue_name not in self._work_queues:
                self._work_queues[queue_name] = queue.SimpleQueue()
                start_thread(self._run_works, self._work_queues[queue_name])
            self._pending_works.add(work)
            self._work_queues[queue_name].put(work)
        return work

    def send_message(self, peer, signature, payload, *, is_collective):
        self._raise_if_aborted()
        key, message = (peer, is_collective), ((self._rank, is_collective), signature, payload)
        if peer == self._rank:
            self._inboxes[key].put(message)
            return
        try:
            if key not in self._connections:
                self._connections[key] = socket.socket(socket.AF_UNIX)
                self._sockets.append(self._connections[key])
                self._connections[key].connect(f"\0{self.peer_handles[peer].split()[0]}")
            self._connections[key].sendall(pickle.dumps(message), socket.MSG_NOSIGNAL)
        except OSError:
            self._block_until_aborted()

    def receive_message(self, peer, signature, *, is_collective):
        """Returns the payload. A message with another `signature` is a mismatch, which hangs."""
        self._raise_if_aborted()
        _, peer_signature, payload = self._inboxes[peer, is_collective].get()
        if peer_signature != signature:
            self._block_until_aborted()
        return payload

    def wait_for_works(self):
        for work in self._pending_works.copy():
            with suppress(dist.DistBackendError):
                work.wait()

    def abort(self):
        with self._lock:
            self._aborted.set()
            for inbox in self._inboxes.values():
                inbox.put((None, None, None))
            for work_queue in self._work_queues.values():
                work_queue.put(None)
            while self._sockets:
                with self._sockets.pop() as connection, suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def _raise_if_aborted(self):
        if self._aborted.is_set():
            raise dist.DistBackendError(f"the simccl communicator of rank {self._rank} was aborted")

    def _block_until_aborted(self):
        self._aborted.wait()
        self._raise_if_aborted()

    def _accept_connections(self, listener):
        with suppress(OSError):
            while True:
                connection, _ = listener.accept()
                self._sockets.append(connection)
                start_thread(self._read_messages, connection)

    def _read_messages(self, connection):
        with suppress(OSError, EOFError, pickle.UnpicklingError), connection.makefile("rb") as file:
            while True:
                message = pickle.load(file)
                self._inboxes[message[0]].put(message)

    def _run_works(self, work_queue):
        while work := work_queue.get():
            complete_work = work.run_function()
            self._pending_works.discard(work)
            del work  # its tensors must not outlive the caller's references
            complete_work()

    def _run_watchdog(self):
        while not self._aborted.wait(_WATCHDOG_INTERVAL_SECONDS):
            timeout = self._options._timeout.total_seconds()
            deadline = time.monotonic() - timeout
            if any(work.start_time < deadline for work in self._pending_works.copy()):
                message = f"simccl watchdog: rank {self._rank} exceeded timeout={timeout} s"
                print(message, file=sys.__stderr__, flush=True)
                os.abort()
