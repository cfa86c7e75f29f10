"""`posix.environ` is the data of `os.environ`."""

import os

from nbdist.compat.os_environment import get_environment_snapshot


def test_snapshot_follows_assignment_and_deletion(monkeypatch):
    before = get_environment_snapshot()
    assert get_environment_snapshot() is before
    monkeypatch.setenv("NBDIST_TEST_VALUE", "é")
    assert get_environment_snapshot() == {**before, "NBDIST_TEST_VALUE": "é"} == os.environ
    monkeypatch.delenv("NBDIST_TEST_VALUE")
    assert get_environment_snapshot() == before
