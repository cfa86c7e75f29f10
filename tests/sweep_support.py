"""Sweeps with checkpoints, Lightning and Comet on a cluster of 2 ranks, and their checks."""

import csv
import threading
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from seeded_training import (
    Model,
    assert_matches_oracle,
    create_targets,
    create_training,
    train_in_one_process,
    train_until_step,
)
from support import read_comet_archive, wait_until

import nbdist

SPACE = {"lr": [0.01, 0.1]}
BEST_LR = 0.1
STEP_COUNT = 6


def wait_for_concurrent_trial(directory):
    """Makes the two trials overlap if each has one rank."""
    if nbdist.size() == 1:
        (directory / f"started-{nbdist.last_run().id}").touch()
        wait_until(lambda: len(list(directory.glob("started-*"))) == 2, 120)


def train_with_checkpoints(lr, directory):
    """Saves at steps 2 and 4, loads the latter at step 5, and ends at `STEP_COUNT`."""
    model, optimizer = create_training(lr)
    assert nbdist.torch.load_checkpoint(model=model, optimizer=optimizer) is None
    for step_count in 2, 4:
        train_until_step(model, optimizer, step_count)
        nbdist.torch.save_checkpoint(model=model, optimizer=optimizer, lr=lr)
    wait_for_concurrent_trial(directory)
    train_until_step(model, optimizer, 5)
    assert nbdist.torch.load_checkpoint(model=model, optimizer=optimizer) == {"lr": lr}
    train_until_step(model, optimizer, STEP_COUNT)
    return model, optimizer


def train_with_lightning(lr, directory):
    """Returns the path of the trainer's checkpoint."""
    import lightning

    import nbdist.lightning

    class Module(Model, lightning.LightningModule):
        def training_step(self, batch):
            self.log("loss", loss := self(batch), sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr)

    trainer = lightning.Trainer(
        strategy="nbdist",
        accelerator="cpu",
        max_epochs=1,
        logger=lightning.pytorch.loggers.CSVLogger(directory),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    wait_for_concurrent_trial(directory)
    targets = torch.cat([create_targets(step) for step in range(STEP_COUNT)])
    trainer.fit(Module(), torch.utils.data.DataLoader(targets, 2 // nbdist.size()))
    return Path(trainer.checkpoint_callback.best_model_path)


def run_training_sweep(train, cluster, directory, **options):
    def run_trial(lr):
        return train(lr, directory)

    return nbdist.run_sweep(run_trial, SPACE, minimize="loss", cluster=cluster, **options)


def compute_expected_losses(run, step_count=STEP_COUNT):
    return pytest.approx(train_in_one_process(run.params["lr"], step_count)[2], rel=1e-5)


def check_runs(sweep):
    assert [(run.status, run.traceback) for run in sweep.runs] == [("finished", "")] * 2
    assert sweep.best_run.params["lr"] == BEST_LR
    for run in sweep.runs:
        losses = np.mean([run.series("loss", rank)[1] for rank in run.ranks("loss")], axis=0)
        assert losses.tolist() == compute_expected_losses(run)


def check_saved_checkpoint(run, step_count):
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    nbdist.torch.load_checkpoint(run, model=model, optimizer=optimizer)
    assert_matches_oracle(model, optimizer, run.params["lr"], step_count)


def check_checkpoints(sweep, cluster):
    """Loads each trial's checkpoint in this process, and trains the best one on all ranks."""
    check_runs(sweep)
    for run in sweep.runs:
        assert_matches_oracle(*run.result, run.params["lr"], STEP_COUNT)
        check_saved_checkpoint(run, step_count=4)

    def continue_training(run_id):
        model, optimizer = create_training(lr=1.0)
        nbdist.torch.load_checkpoint(run_id, model=model, optimizer=optimizer)
        train_until_step(model, optimizer, 9)
        return model, optimizer

    for model, optimizer in cluster.run(continue_training, sweep.best_run.id):
        assert_matches_oracle(model, optimizer, BEST_LR, 9)


def check_lightning_files(sweep):
    check_runs(sweep)
    assert {run.result.parents[1].name for run in sweep.runs} == {"version_0", "version_1"}
    for run in sweep.runs:
        expected_model, _, _ = train_in_one_process(run.params["lr"], STEP_COUNT)
        state = torch.load(run.result)["state_dict"]
        torch.testing.assert_close(state, expected_model.state_dict())
        with (run.result.parents[1] / "metrics.csv").open() as file:
            losses = [float(row["loss"]) for row in csv.DictReader(file)]
        assert losses == compute_expected_losses(run)


def wait_for_comet_archive(directory, run):
    def read_archive():
        with suppress(zipfile.BadZipFile, KeyError):  # the SDK's placeholder has no messages.json
            metrics, messages = read_comet_archive(directory, run.logger_keys[0]["comet"])
            return messages and (metrics, messages)

    return wait_until(read_archive, 120)


def check_comet_archives(sweep, directory, ranks_per_trial, step_count=STEP_COUNT):
    for run in sweep.runs:
        metrics, messages = wait_for_comet_archive(directory, run)
        assert f"'paramName': 'lr', 'paramValue': {run.params['lr']}" in str(messages)
        points = [metrics[f"loss/rank{rank}"] for rank in range(ranks_per_trial)]
        steps, losses = np.mean(points, axis=0).T.tolist()
        assert steps == list(range(step_count))
        assert losses == compute_expected_losses(run, step_count)
    wait_until(lambda: "nbdist Comet" not in [thread.name for thread in threading.enumerate()], 120)
    assert len(list(directory.glob(".cometml-runs/*.zip"))) == len(sweep.runs)
