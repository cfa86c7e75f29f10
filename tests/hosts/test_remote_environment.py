"""The environment of ranks on other hosts."""

import os

import pytest
from testbed import assert_no_leaks

import nbdist

pytestmark = pytest.mark.hosts


@pytest.mark.parametrize("options", [{"hosts": "a,b"}, {"launcher": "slurm", "n": 2, "nodes": 2}])
def test_remote_ranks_get_any_environment(monkeypatch, options):
    variables = {b"SERVICE_%d_PORT" % index: b"%d" % index for index in range(3000)}
    variables |= {b"HUGE": b"x" * 300_000, b"EMPTY": b"", b"ODD": bytes(range(1, 256))}
    # The testbed's own commands cannot run with HUGE.
    with assert_no_leaks(), monkeypatch.context() as patches:
        for name, value in variables.items():
            patches.setenv(os.fsdecode(name), os.fsdecode(value))
        with nbdist.Cluster(**options) as cluster:
            for environment in cluster.run(lambda: dict(os.environb)):
                assert variables.items() <= environment.items()
