"""A script exits before the supervisor process has begun its background job."""

from pathlib import Path

import pytest
from support import run_script, wait_until

import nbdist

SITE_CUSTOMIZE = """
import os, time
from nbdist.system.import_hook import call_after_import

def delay_jobs(module):
    original = module.RunServer.track_job

    def track_job(server):
        open("delayed", "w").close()
        while not os.path.exists("continue"):
            time.sleep(0.01)
        return original(server)

    module.RunServer.track_job = track_job

call_after_import("nbdist.tracking.detached.server", delay_jobs)
"""
SCRIPT = """
import nbdist
cluster = nbdist.Cluster(1, name="queued", detached=True)
nbdist.start_run("own")
cluster.execute_in_background("import nbdist; nbdist.log(loss=1.0)")
"""


@pytest.mark.slow
@pytest.mark.usefixtures("cluster_registry")
def test_queued_job_logs_to_run_of_exited_script(tmp_path):
    Path("sitecustomize.py").write_text(SITE_CUSTOMIZE)
    try:
        result = run_script(SCRIPT, PYTHONPATH=str(tmp_path))
        assert result.returncode == 0, result.stderr
        wait_until(Path("delayed").exists)
    finally:
        Path("continue").touch()
    wait_until(lambda: any(run.metrics for run in nbdist.runs(status="finished")))
    assert [(run.name, run.latest("loss")) for run in nbdist.runs()] == [("own", {0: 1})]
