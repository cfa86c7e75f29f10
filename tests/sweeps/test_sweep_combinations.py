"""Sweeps with checkpoints, Lightning and Comet, on owned and detached clusters."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import wait_until
lazy import optuna
lazy import sweep_support

import nbdist

pytestmark = pytest.mark.slow

NAME = "combinations"
CLIENT_SCRIPT = f"""
import pathlib, sys, nbdist
sys.path[:] = {sys.path!r}

def fit_model(lr):
    from support import wait_until
    from sweep_support import train_with_lightning

    wait_until((directory / "continue").exists, 120)
    return train_with_lightning(lr, directory)

directory, cluster = pathlib.Path.cwd(), nbdist.attach_cluster({NAME!r})
options = dict(minimize="loss", ranks_per_trial=2, comet=True, background=True)
nbdist.run_sweep(fit_model, dict(lr=[0.01, 0.1]), cluster=cluster, **options)
input()
"""


@pytest.fixture(scope="module")
def _start_detached_cluster(start_cluster):
    start_cluster(2, name=NAME, detached=True)
    yield
    nbdist.attach_cluster(NAME).stop()


@pytest.fixture(name="cluster", params=["owned", "detached"])
def get_sweep_cluster(request):
    if request.param == "owned":
        return request.getfixturevalue("lightning_cluster")
    request.getfixturevalue("_start_detached_cluster")
    return nbdist.attach_cluster(NAME)


@pytest.mark.parametrize("ranks_per_trial", [1, 2])
def test_training_continues_from_the_best_trials_checkpoint(cluster, tmp_path, ranks_per_trial):
    sweep = sweep_support.run_training_sweep(
        sweep_support.train_with_checkpoints, cluster, tmp_path, ranks_per_trial=ranks_per_trial
    )
    sweep_support.check_checkpoints(sweep, cluster)


def test_pruned_and_failed_trials_keep_their_checkpoints_and_archives(cluster, tmp_path):
    def fit_model(lr):
        from seeded_training import create_training, train_until_step

        model, optimizer = create_training(lr)
        train_until_step(model, optimizer, 2)
        nbdist.torch.save_checkpoint(model=model, optimizer=optimizer)  # written asynchronously
        nbdist.log(score=lr)
        raise ValueError("injected failure")

    study = optuna.create_study(
        storage=f"sqlite:///{tmp_path}/study.db",  # which a detached cluster needs
        pruner=optuna.pruners.ThresholdPruner(upper=0.05),
    )
    options = {"minimize": "score", "prune": True, "study": study, "ranks_per_trial": 2}
    sweep = nbdist.run_sweep(fit_model, sweep_support.SPACE, comet=True, cluster=cluster, **options)
    assert [run.status for run in sweep.runs] == ["failed", "pruned"]
    for run in sweep.runs:
        sweep_support.check_saved_checkpoint(run, step_count=2)
    sweep_support.check_comet_archives(sweep, tmp_path, ranks_per_trial=2, step_count=2)


def test_concurrent_lightning_trials_have_their_own_files_and_archives(cluster, tmp_path):
    sweep = sweep_support.run_training_sweep(
        sweep_support.train_with_lightning, cluster, tmp_path, comet=True
    )
    sweep_support.check_lightning_files(sweep)
    sweep_support.check_comet_archives(sweep, tmp_path, ranks_per_trial=1)


@pytest.mark.usefixtures("_start_detached_cluster")
def test_lightning_sweep_and_its_uploads_outlive_the_client(tmp_path):
    with subprocess.Popen([sys.executable, "-c", CLIENT_SCRIPT], stdin=subprocess.PIPE) as client:
        try:
            wait_until(lambda: nbdist.runs(status="running"), 120)
        finally:
            client.kill()
    Path("continue").touch()
    wait_until(lambda: len(nbdist.runs(status=["finished", "failed"])) == 2, 120)

    nbdist.attach_cluster(NAME)
    (sweep := nbdist.get_last_sweep()).wait()
    sweep_support.check_lightning_files(sweep)
    sweep_support.check_comet_archives(sweep, tmp_path, ranks_per_trial=2)
