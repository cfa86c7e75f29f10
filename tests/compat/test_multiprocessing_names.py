"""Fails when Python or cloudpickle changes the private names that a rank's workers rely on."""

import inspect
from multiprocessing import connection, pool, popen_forkserver, popen_spawn_posix, queues, spawn

import cloudpickle

from nbdist.compat.cloudpickle import find_class_by_id, get_class_id
from nbdist.compat.multiprocessing import (
    allow_inheritance,
    get_registered_reducer,
    is_pickling_new_process,
)


def list_parameters(function):
    return list(inspect.signature(function).parameters)


def test_patched_functions_have_expected_signatures():
    assert list_parameters(pool.Pool._handle_workers)[0] == "cache"
    assert list_parameters(pool.Pool._maintain_pool)[3] == "pool"
    assert list_parameters(queues.Queue._on_queue_feeder_error) == ["e", "obj"]
    assert "poll" in vars(popen_forkserver.Popen)
    assert "poll" not in vars(popen_spawn_posix.Popen)
    assert "sys_path" in spawn.get_preparation_data("name")
    assert get_registered_reducer(connection.Connection)


def test_inheritance_context_is_restored():
    with allow_inheritance():
        assert is_pickling_new_process()
    assert not is_pickling_new_process()


def test_pickled_class_has_id():
    cls = type("Local", (), {})
    assert get_class_id(cls) is None
    cloudpickle.dumps(cls)
    assert find_class_by_id(get_class_id(cls)) is cls
