"""`Cluster.map` with interrupts and deaths, on owned and detached clusters."""

import os
import signal
import time

import pytest

import nbdist
from nbdist import MapError


def test_stop_keeps_finished_results(two_rank_cluster):
    def interrupt_client(x):
        if x == 30:
            os.kill(client_pid, signal.SIGINT)
            time.sleep(600)
        return x

    client_pid = os.getpid()
    with pytest.raises(KeyboardInterrupt) as raised:
        two_rank_cluster.options(ranks=[0]).map(interrupt_client, range(100))
    assert {x: x for x in range(30)}.items() <= raised.value.results.items()
    assert two_rank_cluster.map(abs, [-1]) == [1]


def test_interrupt_between_jobs_ends_an_endless_map(two_rank_cluster):
    def generate_items():
        yield from [bytes(1 << 20)] * 8
        two_rank_cluster.interrupt()
        while True:
            yield b""

    with pytest.raises(MapError, match="map was interrupted") as raised:
        two_rank_cluster.map(len, generate_items())
    assert raised.value.results


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"name": "mapped", "detached": True}], ids=str)
@pytest.mark.usefixtures("cluster_registry")
def test_item_that_kills_its_rank_is_named(start_cluster, options):
    def exit_on_item(x):
        return os._exit(3) if x == 77 else x

    cluster = start_cluster(2, **options)
    try:
        with pytest.raises(MapError, match=r"item 77 \(77\) failed") as raised:
            cluster.map(exit_on_item, range(300))
        assert raised.value.results == {x: x for x in range(300) if x != 77}
        assert "\N{INVISIBLE SEPARATOR}" not in str(raised.value)
        assert cluster.map(abs, [-1, -2]) == [1, 2]
        with pytest.raises(MapError, match="could not run the remaining items") as raised:
            cluster.map(exit_on_item, [1, 77, 2])
        assert (raised.value.results, list(raised.value.failures)) == ({0: 1}, [1])
        with pytest.raises(nbdist.ClusterError, match="restart"):
            cluster.map(abs, [1])
    finally:
        cluster.stop()
