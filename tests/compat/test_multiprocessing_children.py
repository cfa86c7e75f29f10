"""`multiprocessing.process._children` holds the started processes."""

import multiprocessing

from nbdist.compat.multiprocessing_children import list_worker_pids


def test_worker_is_listed_until_it_is_joined():
    worker = multiprocessing.get_context("spawn").Process(target=int)
    worker.start()
    listed_pids = list_worker_pids()
    worker.join()
    assert worker.pid in listed_pids
    assert worker.pid not in list_worker_pids()
