"""`run_sweep` on real ranks. The oracles are the store, and files that the trials write."""

import itertools
import os
import random
import signal
import threading
import time
from pathlib import Path

import pytest
from support import assert_healthy, wait_until

import nbdist
from nbdist.tracking.store import load_run


def list_statuses(sweep):
    return [run.status for run in sweep.runs]


def test_grid_gives_each_trial_a_run_and_leaves_the_open_run(two_rank_cluster):
    def fit_model(lr, width):
        if lr != 3:
            nbdist.log(loss=float("nan") if lr == 0 else lr * width)
        return lr, width, nbdist.size()

    space = {"lr": [2, 0, 1, 3], "width": [20, 10]}
    with nbdist.start_run("open") as open_run:
        sweep = nbdist.run_sweep(fit_model, space, cluster=two_rank_cluster)
        assert (open_run.status, open_run.metrics) == ("running", [])
    settings = list(itertools.product(*space.values()))
    assert [run.result for run in sweep.runs] == [(*setting, 1) for setting in settings]
    stored_runs = [load_run(Path(f".nbdist/runs/{run.id}.sqlite")) for run in sweep.runs]
    assert [(run.name, run.status, *run.params.values()) for run in stored_runs] == [
        (f"fit_model trial {number}", "finished", *setting)
        for number, setting in enumerate(settings)
    ]
    assert all("def fit_model(lr, width)" in run.source for run in stored_runs)
    assert sweep.to_pandas().loc[5, ["lr", "width", "loss"]].tolist() == [1, 10, 10]
    assert list(sweep.to_pandas())[:3] == ["status", "lr", "width"]
    assert nbdist.get_last_sweep() is sweep
    assert "8 finished" in repr(sweep)
    with pytest.raises(nbdist.NbdistError, match="minimize="):
        _ = sweep.best_run

    space["lr"].remove(3)
    sweep = nbdist.run_sweep(fit_model, space, maximize="loss", cluster=two_rank_cluster)
    assert sweep.best_run.params == {"lr": 2, "width": 20}


def test_seed_depends_only_on_the_sweeps_seed_and_the_number(two_rank_cluster):
    def draw_numbers(ranks, seed):
        cluster = two_rank_cluster.options(ranks=ranks)
        sweep = nbdist.run_sweep(
            lambda x: random.random(), {"x": [0, 1]}, seed=seed, repeat_count=2, cluster=cluster
        )
        return [run.result for run in sweep.runs]

    numbers = draw_numbers([0, 1], seed=1)
    assert draw_numbers([1], seed=1) == numbers
    assert len({*numbers, *draw_numbers([0, 1], seed=2)}) == 8


@pytest.mark.slow
def test_trial_that_raises_deadlocks_or_times_out_fails_alone(two_rank_cluster):
    def fit_model(fault):
        if fault == "error" and nbdist.rank() == 1:
            raise ValueError("diverged")
        if fault == "deadlock":
            nbdist.recv(1 - nbdist.rank())
        while fault == "timeout":
            time.sleep(0.01)
        return nbdist.allreduce(1)

    for faults, timeout, texts in [
        (["error", "deadlock"], None, ["ValueError: diverged", "deadlock"]),
        (["timeout"], 2, ["timed out"]),
    ]:
        cluster = two_rank_cluster.options(timeout=timeout)
        sweep = nbdist.run_sweep(
            fit_model, {"fault": [*faults, "none"]}, ranks_per_trial=2, cluster=cluster
        )
        assert list_statuses(sweep) == ["failed"] * len(faults) + ["finished"]
        assert all(text in run.traceback for text, run in zip(texts, sweep.runs, strict=False))
        assert sweep.runs[-1].result == 2
    assert_healthy(two_rank_cluster)


def test_sweep_ends_only_if_its_first_trials_fail_alike(two_rank_cluster):
    def fit_model(x):
        if x < 100:
            raise (KeyError if x < 0 else ValueError)(f"x is {x}")

    cluster = two_rank_cluster.options(ranks=[1])
    with pytest.raises(nbdist.CellError, match="ValueError: x is 0"):
        nbdist.run_sweep(fit_model, {"x": list(range(50))}, cluster=cluster)
    assert list_statuses(nbdist.get_last_sweep()) == ["failed"] * 3
    sweep = nbdist.run_sweep(fit_model, {"x": [-1, 1, 2, 100]}, cluster=cluster)
    assert list_statuses(sweep) == ["failed"] * 3 + ["finished"]


def test_bad_arguments_are_errors_before_any_trial(two_rank_cluster):
    for options, error_type, text in [
        ({"cluster": None}, nbdist.ClusterError, "needs a cluster"),
        ({"ranks_per_trial": 3}, nbdist.ClusterError, "only ranks 0"),
        ({"ranks_per_trial": 0}, ValueError, "ranks_per_trial must be"),
        ({"seed": 0.5}, ValueError, "seed must be"),
        ({"cluster": two_rank_cluster.options(max_restarts=1)}, ValueError, "max_restarts"),
    ]:
        with pytest.raises(error_type, match=text):
            nbdist.run_sweep(lambda x: x, {"x": [1]}, **{"cluster": two_rank_cluster} | options)
    assert not nbdist.runs(name="sweep trial*")


def test_background_sweep_holds_only_its_ranks_and_can_be_stopped(two_rank_cluster):
    def fit_model(x):
        with open("calls", "a") as file:
            file.write(str(x))
        while x == 2 and not os.path.exists("continue"):
            time.sleep(0.01)

    options = {"cluster": two_rank_cluster.options(ranks=[1]), "background": True, "resume": True}
    sweep = nbdist.run_sweep(fit_model, {"x": [0, 1, 2, 3]}, **options)
    try:
        wait_until(lambda: Path("calls").exists() and Path("calls").read_text() == "012")
        other_rank = two_rank_cluster.options(ranks=[0])
        assert other_rank.run(nbdist.rank) == [0]
        with pytest.raises(nbdist.ClusterError, match=r"rank 1 \(the sweep 'fit_model'\)"):
            two_rank_cluster.execute("pass")
        with pytest.raises(nbdist.NbdistError, match="still running"):
            nbdist.run_sweep(fit_model, {"x": [0, 1, 2, 3]}, cluster=other_rank, resume=True)
        assert sweep.is_running
    finally:
        two_rank_cluster.interrupt()
        with pytest.raises(KeyboardInterrupt):
            sweep.wait()
    two_rank_cluster.wait()  # which does not raise it again
    assert list_statuses(sweep) == ["finished", "finished", "interrupted"]
    Path("continue").touch()
    resumed = nbdist.run_sweep(fit_model, {"x": [0, 1, 2, 3]}, **options)
    resumed.wait()
    assert (list_statuses(resumed), Path("calls").read_text()) == (["finished"] * 4, "01223")


def test_another_thread_stops_a_sweep_of_short_trials(two_rank_cluster):
    def interrupt_sweep():
        wait_until(Path("started").exists)
        two_rank_cluster.interrupt()

    thread = threading.Thread(target=interrupt_sweep)
    thread.start()
    with pytest.raises(KeyboardInterrupt):
        nbdist.run_sweep(
            lambda x: Path("started").touch(), {"x": list(range(2000))}, cluster=two_rank_cluster
        )
    thread.join()
    assert_healthy(two_rank_cluster)


@pytest.mark.slow
def test_rank_death_costs_one_trial(start_cluster):
    def fit_model(x):
        if x == "kill" and nbdist.rank() == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return nbdist.allreduce(1)

    with start_cluster(3) as cluster:
        options = {"ranks_per_trial": 2, "cluster": cluster}
        sweep = nbdist.run_sweep(fit_model, {"x": ["a", "kill", "b", "c"]}, **options)
        assert [run.result for run in sweep.runs] == [2, None, 2, 2]
        assert "killed by signal 9" in sweep.runs[1].traceback
        with pytest.raises(nbdist.ClusterError, match="dead or stuck: rank 1"):
            nbdist.run_sweep(fit_model, {"x": ["a", "kill", "b"]}, **options)
        assert list_statuses(nbdist.get_last_sweep()) == ["finished", "failed"]
        with pytest.raises(nbdist.ClusterError, match="too few ranks are alive"):
            nbdist.run_sweep(fit_model, {"x": ["a"]}, **options)
