"""Fails if ipyparallel's controller no longer uses the names that nbdist overrides."""

import json
import subprocess
import sys
import tempfile

import pytest

# In a subprocess, because the controller is a singleton that installs signal handlers.
_PROGRAM = """
import json, multiprocessing, os, sys, zmq
from ipyparallel import util
from nbdist.compat.ipyparallel_controller import UnixSocketController

directory = sys.argv[1]
util.select_random_ports = None  # the controller must not probe for TCP ports
controller = UnixSocketController.instance(
    transport="ipc", ip=f"{directory}/socket", use_threads=True, broadcast_scheduler_depth=0
)
controller.initialize([f"--ipython-dir={directory}", f"--profile-dir={directory}"])
publisher = zmq.Context.instance().socket(zmq.XPUB)  # receives the hub's subscriptions
publisher.connect(controller.monitor_url)

def print_state():
    with open(f"{directory}/security/ipcontroller-engine.json") as file:
        connection_info = json.load(file)
    state = {
        "child_count": len(multiprocessing.active_children()),
        "subscription_count": publisher.poll(0),
        "registration_url": "{interface}:{registration}".format(**connection_info),
        "socket_urls": [f"ipc://{directory}/{name}" for name in os.listdir(directory)],
    }
    print(json.dumps(state), flush=True)
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(0)

controller.loop.call_later(0.3, print_state)
controller.start()
"""


@pytest.fixture(scope="module")
def controller_state():
    with tempfile.TemporaryDirectory() as directory:  # pytest's is too long for a socket's path
        command = [sys.executable, "-c", _PROGRAM, directory]
        return json.loads(subprocess.check_output(command, timeout=50))


def test_controller_starts_no_heart_monitor_process(controller_state):
    assert controller_state["child_count"] == 0


def test_hub_does_not_subscribe_to_relayed_messages(controller_state):
    assert controller_state["subscription_count"] == 0


def test_socket_is_bound_at_url_that_engines_construct(controller_state):
    assert controller_state["registration_url"] in controller_state["socket_urls"]
