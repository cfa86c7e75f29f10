"""A run that ranks start belongs to their cluster."""

import pytest

import nbdist


def test_clusters_log_to_their_own_runs(two_rank_cluster, three_rank_cluster):
    two_rank_cluster.execute("nbdist.start_run('first')")
    three_rank_cluster.execute("nbdist.start_run('second')")
    two_rank_cluster.execute("nbdist.log(loss=1.0); nbdist.end_run()")
    three_rank_cluster.execute("nbdist.log(loss=2.0); nbdist.end_run()")
    values = {run.name: run.to_pandas()["value"].tolist() for run in nbdist.runs()}
    assert values == {"first": [1, 1], "second": [2, 2, 2]}


@pytest.mark.slow
def test_run_survives_restart_and_ends_with_its_cluster(private_cluster, two_rank_cluster):
    private_cluster.execute("nbdist.start_run('first')")
    two_rank_cluster.execute("nbdist.start_run('second')")
    private_cluster.restart()
    private_cluster.execute("nbdist.log(loss=1.0)")
    private_cluster.stop()
    states = {run.name: (run.status, len(run.to_pandas())) for run in nbdist.runs()}
    assert states == {"first": ("finished", 2), "second": ("running", 0)}
