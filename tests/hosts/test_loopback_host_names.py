"""Hosts whose own names resolve to 127.0.1.1, as in the /etc/hosts of Debian and Ubuntu."""

import os
from contextlib import ExitStack

import pytest
from support import run_script
from testbed import resolve_name_to_loopback

import nbdist
from nbdist.system.network import find_external_address

pytestmark = pytest.mark.hosts
GLOO_PROGRAM = """
import nbdist.torch, torch, torch.distributed as dist
{start}
total = torch.ones(1)
dist.all_reduce(total, group=group)
assert total.item() == 2
"""
DEFAULT_GROUP = "dist.init_process_group('gloo'); group = None"
SUBGROUP = "nbdist.torch.init(); group = dist.new_group(backend='gloo')"


@pytest.fixture(scope="module", autouse=True)
def _resolve_names_to_loopback():
    with ExitStack() as stack:
        for host in "login", "a", "b":
            stack.enter_context(resolve_name_to_loopback(host))
        yield


@pytest.fixture(autouse=True)
def _unset_interface(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)


@pytest.mark.parametrize(
    ("hosts", "expected_address"),
    [("a,b", "10.77.0.2"), ("localhost,a", "10.77.0.1"), ("a,localhost", "10.77.0.2")],
)
def test_cluster_uses_interface_between_hosts(hosts, expected_address):
    with nbdist.Cluster(hosts=hosts) as cluster:
        cluster.execute(GLOO_PROGRAM.format(start=DEFAULT_GROUP))
        assert cluster.run(os.getenv, "MASTER_ADDR") == [expected_address] * 2
        assert cluster.run(os.getenv, "NCCL_SOCKET_IFNAME") == ["eth0"] * 2


@pytest.mark.parametrize("start", [DEFAULT_GROUP, SUBGROUP])
def test_script_connects_gloo_group(start):
    result = run_script(GLOO_PROGRAM.format(start=start), 2, hosts={"a": 1, "b": 1})
    assert result.returncode == 0, result.stderr


def test_script_ignores_address_of_launchers_host():
    program = GLOO_PROGRAM.format(start=DEFAULT_GROUP)
    result = run_script(program, 2, hosts={"a": 1, "b": 1}, NBDIST_HOST_ADDRESS="10.77.0.1")
    assert result.returncode == 0, result.stderr


def test_unresolvable_peer_is_reached_by_its_addresses():
    assert find_external_address("login", ["unknown", "10.77.0.2"]) == "10.77.0.1"


def test_users_interface_wins(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "ib0")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "ib1")
    with nbdist.Cluster(hosts="localhost,a") as cluster:
        assert cluster.run(os.getenv, "GLOO_SOCKET_IFNAME") == ["ib0"] * 2
        assert cluster.run(os.getenv, "NCCL_SOCKET_IFNAME") == ["ib1"] * 2
