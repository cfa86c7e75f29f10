"""The merged run of a script's ranks does not depend on the order of their messages."""

from nbdist.tracking import store
from nbdist.tracking.deltas import RunCursor
from nbdist.tracking.lifecycle import flush_runs
from nbdist.tracking.run import Run
from nbdist.tracking.script.merger import RankMessage, RunMerger, RunUpdate


def test_run_stays_open_for_rank_whose_first_update_is_late(capsys):
    merger, header = RunMerger(awaited_ranks=[1]), Run(spans_cells=True).copy_header()
    for rank, expected_status in enumerate(["running", "finished"]):
        cursor = RunCursor(run := Run.from_header(header))
        deltas = [cursor.read_delta()]
        run.params["seed"], run.status = rank, "finished"
        deltas.append(cursor.read_delta())
        updates = [RunUpdate(delta, None, "") for delta in deltas]
        merger.merge_message(RankMessage(rank, updates, None))
        flush_runs(timeout=30)
        stored_run = store.load_run(store.get_run_path(header.id))
        assert (stored_run.status, stored_run.params) == (expected_status, {"seed": 0})
    assert capsys.readouterr().err.count("differs by rank") == 1
