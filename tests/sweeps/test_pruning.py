"""Where a pruned trial stops on each of its ranks, and which parameters a cell reads."""

import optuna
import pytest

import nbdist
from nbdist.sweeps.api import Cell


def run_pruned_sweep(cluster, function, limit, ranks_per_trial=2, **constants):
    """Trial 1 is pruned once its loss exceeds `limit`, and trials 0 and 2 finish."""
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=limit))
    sweep = nbdist.run_sweep(
        function,
        {"slope": [0, 1, -1], **constants},
        minimize="loss",
        prune=True,
        study=study,
        ranks_per_trial=ranks_per_trial,
        cluster=cluster,
    )
    assert [(run.status, run.traceback) for run in sweep.runs] == [
        ("finished", ""),
        ("pruned", ""),
        ("finished", ""),
    ]
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED", "COMPLETE"]
    assert sweep.best_run is sweep.runs[2]
    return sweep.runs[1], study.trials[1]


def count_points(run, metric):
    return [len(run.read_points((metric, rank))) // 3 for rank in run.ranks(metric)]


@pytest.mark.parametrize(
    ("logging_ranks", "has_collectives", "step_count"),
    [((0, 1), True, 3), ((0, 1), False, 3), ((0,), True, 4), ((1,), True, 4)],
)
def test_ranks_stop_at_same_point(two_rank_cluster, logging_ranks, has_collectives, step_count):
    def fit_model(slope):
        from contextlib import suppress
        from unittest.mock import patch

        timeout = 60 if len(logging_ranks) == 2 else 0.5  # so that load cannot change the mean
        for step in range(8):
            with suppress(Exception), patch("nbdist.engine.pruning._PEER_TIMEOUT_SECONDS", timeout):
                if has_collectives:
                    nbdist.barrier()
                if nbdist.rank() in logging_ranks:
                    nbdist.log(loss=slope * step + nbdist.rank() / 4)
            nbdist.log(completed_step=step)

    run, trial = run_pruned_sweep(two_rank_cluster, fit_model, 2.5)
    assert count_points(run, "completed_step") == [step_count] * 2
    offset = sum(logging_ranks) / len(logging_ranks) / 4
    assert trial.intermediate_values == {step: step + offset for step in range(4)}


def test_rank_without_reports_or_collectives_is_stopped(two_rank_cluster):
    def fit_model(slope):
        import time

        while nbdist.rank() == 1 and slope == 1:
            time.sleep(0.01)
        for step in range(8 if nbdist.rank() == 0 else 0):
            nbdist.log(loss=slope * step)

    run, _ = run_pruned_sweep(two_rank_cluster, fit_model, 2.5)
    assert count_points(run, "loss") == [5]


def test_fast_loop_sends_few_reports(two_rank_cluster):
    def fit_model(slope):
        for step in range(20_000):
            nbdist.log(loss=slope * step)

    run, trial = run_pruned_sweep(two_rank_cluster, fit_model, 5000)
    assert count_points(run, "loss") == [trial.last_step + 1] * 2
    assert 5000 < trial.last_step <= 7500
    assert len(trial.intermediate_values) < 500


@pytest.mark.slow
def test_report_is_no_barrier(two_rank_cluster):
    def fit_model(slope):
        for step in range(2 if slope == 1 else 1):
            with nbdist.rank_zero_first():
                nbdist.log(loss=slope * (step + 1))

    run_pruned_sweep(two_rank_cluster, fit_model, 0.5)


def test_cell_parameter_must_be_read(two_rank_cluster):
    def run_cell(text):
        return nbdist.run_sweep(Cell(text, None, print), {"width": [3]}, cluster=two_rank_cluster)

    with pytest.raises(ValueError, match=r"'width', which the cell never reads.*'widht'"):
        run_cell("widht + 1")
    with pytest.raises(ValueError, match="assigns before it reads"):
        run_cell("width = 2; width")
    two_rank_cluster.execute("class Reader:\n    def read_width(self): return width")
    try:
        assert run_cell("Reader().read_width()").runs[0].status == "finished"
    finally:
        two_rank_cluster.execute("del Reader; __import__('gc').collect()")


@pytest.mark.slow
def test_lightning_and_ddp_are_pruned(lightning_cluster):
    def fit_model(slope, library):
        import lightning
        import torch

        import nbdist.lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, batch):
                nbdist.log(epoch=self.current_epoch)
                return self.layer(batch).sum()

            def validation_step(self, batch):
                self.log("loss", float(slope * self.current_epoch))

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        if library == "lightning":
            loader = torch.utils.data.DataLoader(torch.ones(4, 1), batch_size=2)
            trainer = lightning.Trainer(
                strategy=nbdist.lightning.NbdistStrategy(),
                accelerator="cpu",
                max_epochs=6,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
            )
            trainer.fit(Model(), loader, loader)
            return
        torch.distributed.init_process_group(library)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        for epoch in range(6):
            model(torch.ones(1)).sum().backward()
            nbdist.log(epoch=epoch)
            if nbdist.rank() == 0:
                nbdist.log(loss=slope * epoch)

    run, _ = run_pruned_sweep(lightning_cluster, fit_model, 2.5, library="lightning")
    assert count_points(run, "epoch") == [4, 4]
    run, _ = run_pruned_sweep(lightning_cluster, fit_model, 2.5, library="gloo")
    assert count_points(run, "epoch") in ([4, 4], [5, 5])
