"""A pause of the garbage collector leaves its settings as they were."""

import gc
from contextlib import suppress

import pytest

from nbdist.system.garbage_collector import pause_collection


@pytest.fixture(autouse=True)
def _restore_collector():
    yield
    gc.unfreeze()
    gc.enable()


def test_objects_of_failed_block_are_in_oldest_generation():
    with suppress(KeyboardInterrupt), pause_collection():
        value = [gc.isenabled()]
        raise KeyboardInterrupt
    assert (value, gc.isenabled()) == ([False], True)
    assert any(item is value for item in gc.get_objects(generation=2))


def test_disabled_collector_stays_disabled():
    gc.disable()
    with pause_collection():
        pass
    assert not gc.isenabled()


def test_frozen_objects_stay_frozen():
    gc.freeze()
    with pause_collection():
        pass
    assert gc.get_freeze_count() > 0
