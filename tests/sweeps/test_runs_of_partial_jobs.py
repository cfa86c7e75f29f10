"""The runs of jobs on only some ranks."""

import pytest
from own_world_support import run_own_world

import nbdist


def get_values(run):
    frame = run.to_pandas()
    return sorted(zip(frame["rank"], frame["value"], strict=True))


def test_start_run_involves_only_the_ranks_of_its_cell(three_rank_cluster):
    cluster = three_rank_cluster
    left, right = cluster.options(ranks=[0]), cluster.options(ranks=[1, 2])
    with pytest.raises(nbdist.CellError, match="'1' on rank 1, but '2' on rank 2"):
        right.execute("nbdist.start_run(str(nbdist.rank()))")
    left.execute("nbdist.start_run('left'); nbdist.log(x=1)")
    right.execute("nbdist.start_run('right'); nbdist.log(x=2)")
    left.execute("nbdist.log(x=3)")
    right.execute("nbdist.end_run(); nbdist.start_run(resume=nbdist.runs(name='right')[0].id)")
    right.execute("nbdist.log(x=4)")
    cluster.execute("nbdist.start_run('all'); nbdist.end_run()")
    assert {run.name: get_values(run) for run in nbdist.runs() if run.name != "all"} == {
        "left": [(0, 1), (0, 3)],
        "right": [(1, 2), (1, 4), (2, 2), (2, 4)],
    }
    assert [run.status for run in nbdist.runs()] == ["finished"] * 3


def test_runs_of_an_own_world_have_its_ranks_and_end_with_it(three_rank_cluster):
    cluster = three_rank_cluster
    cluster.execute("import time; nbdist.start_run('notebook')")
    code = "nbdist.log(x=nbdist.rank()); time.sleep(0.05 * nbdist.rank()); nbdist.barrier()"
    run_own_world(cluster, [1, 2], code, run_name="default")
    run_own_world(cluster, [1, 2], f"nbdist.start_run('started'); {code}")
    cluster.execute("nbdist.log(x=5)")
    runs = {run.name: run for run in nbdist.runs()}
    for run in runs["default"], runs["started"]:
        assert (run.status, run.world_size, sorted(run.activity)) == ("finished", 2, [0, 1])
        assert get_values(run) == [(0, 0), (1, 1)]
        assert run.activity[0].waiting + run.activity[1].waiting > 0
    nbdist.end_run()
    assert runs["notebook"].status == "finished"
    assert get_values(runs["notebook"]) == [(0, 5), (1, 5), (2, 5)]
