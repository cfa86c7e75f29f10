"""Sweeps with checkpoints, Lightning and Comet, on a detached cluster of two hosts."""

import pytest
lazy import sweep_support

import nbdist

pytestmark = [pytest.mark.hosts, pytest.mark.slow]


@pytest.fixture(name="cluster", scope="module")
def start_two_host_cluster():
    cluster = nbdist.Cluster(hosts="a:1,b:1", name="sweeps", detached=True)
    yield cluster
    cluster.stop()


@pytest.mark.parametrize("ranks_per_trial", [1, 2])
def test_training_continues_from_the_best_trials_checkpoint(cluster, tmp_path, ranks_per_trial):
    sweep = sweep_support.run_training_sweep(
        sweep_support.train_with_checkpoints, cluster, tmp_path, ranks_per_trial=ranks_per_trial
    )
    sweep_support.check_checkpoints(sweep, cluster)


@pytest.mark.parametrize("ranks_per_trial", [1, 2])
def test_lightning_trials_have_their_own_files_and_archives(cluster, tmp_path, ranks_per_trial):
    options = {"ranks_per_trial": ranks_per_trial, "comet": True}
    sweep = sweep_support.run_training_sweep(
        sweep_support.train_with_lightning, cluster, tmp_path, **options
    )
    sweep_support.check_lightning_files(sweep)
    sweep_support.check_comet_archives(sweep, tmp_path, ranks_per_trial)
