"""Killing a process tree leaves nothing, even while it forks."""

import psutil
from support import filter_alive, wait_until

from nbdist.engine.process_tree import kill_processes, suspend_process_trees


def test_tree_does_not_grow_after_it_is_listed():
    root = psutil.Popen(["sh", "-c", "for _ in $(seq 300); do sleep 30 & sleep 0.01; done"])
    try:
        wait_until(lambda: len(root.children()) > 2)
        processes = suspend_process_trees([root])
        wait_until(lambda: root.status() == psutil.STATUS_STOPPED)
        assert set(root.children(recursive=True)) <= set(processes)
        kill_processes(processes)
        assert not filter_alive(processes)
    finally:
        root.kill()
        root.wait()
