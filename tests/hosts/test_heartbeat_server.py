"""The heartbeat server, with the test in the role of a rank monitor. Needs no testbed."""

import json
from contextlib import closing
from pathlib import Path

import pytest
import zmq
from support import wait_until

from nbdist.engine.exit_channel import ExitReceiver
from nbdist.engine.files import RankFiles, get_log_path
from nbdist.protocol.hosts import (
    Heartbeat,
    OutputTail,
    RankExit,
    ResourceUsage,
    format_password_digest,
)
from nbdist.supervisor.heartbeat_server import HeartbeatServer
from nbdist.system.gpus import GpuUsage
from nbdist.system.network import find_free_port

PASSWORD = "registered password"


@pytest.fixture
def exit_receiver():
    with closing(ExitReceiver(Path())) as receiver:  # `tmp_path` may be too long for a socket
        yield receiver


@pytest.fixture
def deliver_messages(tmp_path, exit_receiver):
    """A function that sends messages to a server, and runs it until it acknowledges a heartbeat."""
    get_log_path(tmp_path, "launcher").write_text(format_password_digest(PASSWORD))
    port, (public_key, secret_key) = find_free_port(), zmq.curve_keypair()
    server = HeartbeatServer(Path(), port, secret_key.decode())
    with zmq.Context() as context, context.socket(zmq.DEALER) as connection:
        connection.curve_publickey, connection.curve_secretkey = zmq.curve_keypair()
        connection.curve_serverkey, connection.linger = public_key, 0
        connection.connect(f"tcp://127.0.0.1:{port}")

        def send_messages(*messages):
            for message in messages:
                is_record = isinstance(message, Heartbeat)
                connection.send(json.dumps(message).encode() if is_record else message)
            wait_until(lambda: server.run_tick() or connection.poll(0))

        yield send_messages
    server._socket.context.destroy(linger=0)


def test_heartbeat_is_mirrored_into_rank_files(deliver_messages, exit_receiver, tmp_path):
    usage = ResourceUsage(5, GpuUsage(1, 2, 0.5))
    rank_exit = RankExit(3, [OutputTail(0, 6, "output")], "", [])
    deliver_messages(Heartbeat(1, "a", PASSWORD, usage, "stack", rank_exit))
    files = RankFiles(tmp_path, 1)
    assert ResourceUsage.from_json(files.resource_usage.read_text()).gpu.load == 0.5
    assert files.stack.read_text() == "stack"
    assert list(exit_receiver.receive_exits()) == [(1, rank_exit)]


def test_malformed_and_unauthenticated_messages_are_ignored(deliver_messages, tmp_path):
    malformed = [b"[", b"\xff", b"{}", b"null", b"[" * 1_000_000]
    unauthenticated = [Heartbeat(0, "a", password) for password in ("wrong", 1, [], None)]
    deliver_messages(*malformed, *unauthenticated, Heartbeat(1, "a", PASSWORD))
    assert [path.name for path in tmp_path.glob("rank-*")] == ["rank-1.resource_usage"]
