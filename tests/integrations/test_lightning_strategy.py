"""Tests NbdistStrategy against the same Trainer in one process, on the concatenated batches."""

import pickle
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CometLogger
from support import (
    Kernel,
    read_comet_archive,
    run_script,
    split_lines_by_rank,
)
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import nbdist
from nbdist.lightning import Interrupted, NbdistStrategy

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET_OPTIONS = {
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "logger": False,
    "enable_checkpointing": False,
}


class Model(lightning.LightningModule):
    """Has batch norm, a layer from `configure_model`, and can fail on rank 1 at `failing_step`."""

    def __init__(self, failing_step=None):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh())
        self.failing_step = failing_step

    def configure_model(self):
        if not hasattr(self, "head"):
            torch.manual_seed(1)
            self.head = nn.Linear(4, 1, device="cpu")  # a GPU has another generator

    def forward(self, batch):
        return self.head(self.net(batch[0]))

    def training_step(self, batch):
        assert (self.global_step, self.global_rank) != (self.failing_step, 1), "injected failure"
        self.log("loss", loss := (self(batch) - batch[1]).square().mean())
        return loss

    def validation_step(self, batch):
        self.log("error", (self(batch) - batch[1]).abs().mean(), sync_dist=True)

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)]


def create_loader(batch_size, length=40):
    x = torch.randn(length, 3, generator=torch.Generator().manual_seed(0))
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size)


def create_trainer(strategy, **options):
    settings = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    return lightning.Trainer(
        strategy=strategy, sync_batchnorm=strategy != "auto", **QUIET_OPTIONS | settings | options
    )


def fit_in_one_process(epochs):
    trainer, model = create_trainer("auto", max_epochs=epochs), Model()
    trainer.fit(model, create_loader(8), create_loader(8))
    return trainer, model


@pytest.fixture
def cluster(lightning_cluster):
    return lightning_cluster


def test_fit_on_ranks_matches_one_process(cluster):
    def fit_on_rank():
        import nbdist.lightning

        trainer, model = create_trainer("nbdist"), Model()
        trainer.fit(model, create_loader(4), create_loader(4))
        if nbdist.rank() == 0:
            # After fit, backward is local. A leftover hook would average on the last of these.
            for _ in range(trainer.accumulate_grad_batches):
                model.eval()([torch.ones(1, 3)]).sum().backward()
        return trainer.world_size, trainer.global_rank, model.state_dict()

    expected = fit_in_one_process(2)[1].state_dict()
    assert_close(cluster.run(fit_on_rank), [(2, 0, expected), (2, 1, expected)])
    assert nbdist.last_run().series("loss", rank=1)[0].tolist() == list(range(6))
    assert nbdist.last_run().ranks("error") == [0, 1]


def test_fit_from_kernel_returns_state_and_resumes(cluster, tmp_path):
    checkpoint = ModelCheckpoint(tmp_path, monitor="error")
    trainer = create_trainer(
        NbdistStrategy(cluster), callbacks=[checkpoint], enable_checkpointing=True
    )
    model = Model()
    weight = model.net[0].weight
    trainer.fit(model, create_loader(4), create_loader(4))
    assert (trainer.global_step, trainer.current_epoch) == (6, 2)
    trainer.fit_loop.max_epochs = 4
    trainer.fit(model, create_loader(4), create_loader(4))

    reference_trainer, expected = fit_in_one_process(4)
    assert model.net[0].weight is weight
    assert_close(model.state_dict(), expected.state_dict())
    assert_close(
        trainer.optimizers[0].state[weight],
        reference_trainer.optimizers[0].state[expected.net[0].weight],
    )
    assert (trainer.global_step, trainer.current_epoch) == (12, 4)
    assert_close(trainer.callback_metrics["error"], reference_trainer.callback_metrics["error"])
    assert Path(checkpoint.best_model_path).exists()
    trainer.save_checkpoint(tmp_path / "last.ckpt")

    for method in "validate", "test":
        results = (
            getattr(each_trainer, method)(each_model, create_loader(4), verbose=False)
            for each_trainer, each_model in [(trainer, model), (reference_trainer, expected)]
        )
        assert_close(*results, rtol=1e-5, atol=1e-5)
    loaders = [create_loader(4, 19), create_loader(4, 3)]
    assert_close(trainer.predict(model, loaders), reference_trainer.predict(expected, loaders))
    trainer.test(dataloaders=create_loader(4), ckpt_path="best", verbose=False)
    assert_close(model.state_dict(), torch.load(checkpoint.best_model_path, "cpu")["state_dict"])


def test_modules_and_tensors_from_setup_are_returned(cluster):
    class SetupModel(Model):
        def setup(self, stage):
            self.net[0] = nn.Linear(3, 4, bias=False)
            self.scale = nn.Parameter(torch.ones(1))
            self.register_buffer("draw", torch.rand(1), persistent=False)
            self.draws = nbdist.allgather(self.draw).tolist()

        def forward(self, batch):
            return super().forward(batch) * self.scale

        def on_fit_end(self):
            self.final_state = {name: value.clone() for name, value in self.state_dict().items()}

    trainer, model = create_trainer(NbdistStrategy(cluster)), SetupModel()
    trainer.fit(model, create_loader(4))
    assert_close(dict(model.state_dict()), model.final_state)
    assert model.draws == [model.draw.item()] * 2
    assert set(trainer.optimizers[0].state) == set(model.parameters())


def test_failure_keeps_progress_and_records_failed_rank(cluster):
    trainer, model = create_trainer(NbdistStrategy(cluster)), Model(failing_step=4)
    with pytest.raises(nbdist.CellError, match="rank 1 raised AssertionError: injected failure"):
        trainer.fit(model, create_loader(4))
    assert (trainer.global_step, cluster._service.get_failed_ranks()) == (4, [1])
    model.failing_step = None
    trainer.fit(model, create_loader(4))
    assert trainer.current_epoch == 2


def test_devices_must_equal_rank_count(cluster):
    with pytest.raises(nbdist.ClusterError, match="devices=3, but there are 2 ranks"):
        create_trainer(NbdistStrategy(cluster), devices=3).fit(Model(), create_loader(4))


@pytest.mark.slow
def test_comet_logger_keeps_one_experiment(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("COMET_START_ONLINE", "false")
    logger = CometLogger(mode="create")
    key = logger.version
    # Without our handling, a round trip to the ranks would lose the key.
    assert pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(logger))))._experiment_key is None

    trainer, model = (
        create_trainer(NbdistStrategy(cluster), logger=logger, log_every_n_steps=1),
        Model(),
    )
    trainer.fit(model, create_loader(4))
    trainer.test(model, create_loader(4), verbose=False)
    assert trainer.logger.version == key
    assert [run.logger_keys for run in nbdist.runs()] == [
        {0: {"comet": key}, 1: {"comet": key}}
    ] * 2
    logger.experiment.end()
    assert len(list(tmp_path.glob(".cometml-runs/*"))) == 1
    metrics, _ = read_comet_archive(tmp_path, key)
    assert {name: len(points) for name, points in metrics.items()} == {"loss": 6, "error": 1}


ENDLESS_TRAINING_SOURCE = """
import sys, time, torch, lightning, nbdist.lightning
class Endless(lightning.LightningModule):
    def __init__(self): super().__init__(); self.layer = torch.nn.Linear(1, 1)
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
    def training_step(self, x):
        if self.global_step % 50 == 5: print("training")
        time.sleep(0.01)
        return self.layer(x).sum()
trainer = lightning.Trainer(strategy="nbdist", max_epochs=-1, barebones=True)
model, data = Endless(), torch.utils.data.DataLoader(torch.ones(999, 1))
"""
SCHEDULER_VARIABLES = {
    "SLURM_NTASKS": "7",
    "SLURM_JOB_NAME": "job",
    "SLURM_PROCID": "3",
    "SLURM_NODEID": "1",
    "RANK": "5",
    "TORCHELASTIC_RUN_ID": "other",
}


def test_scheduler_variables_are_ignored(monkeypatch):
    for name, value in SCHEDULER_VARIABLES.items():
        monkeypatch.setenv(name, value)
    trainer = create_trainer("nbdist")
    assert (trainer.global_rank, trainer.world_size) == (0, 1)


def test_keyboard_interrupt_becomes_interrupted(cluster):
    class InterruptedModel(Model):
        def on_train_epoch_end(self):
            raise KeyboardInterrupt

    def fit_on_rank():
        trainer = create_trainer(NbdistStrategy())
        with pytest.raises(Interrupted):
            trainer.fit(InterruptedModel(), create_loader(4))
        return trainer.global_step

    assert cluster.run(fit_on_rank) == [3, 3]


@pytest.mark.slow
def test_repeated_interrupts_in_kernel_under_scheduler(tmp_path):
    with Kernel(tmp_path, **SCHEDULER_VARIABLES) as kernel:
        kernel.run_checked(f"%distributed start -n 2\n{ENDLESS_TRAINING_SOURCE}")
        kernel.run_checked(f"%%distributed\n{ENDLESS_TRAINING_SOURCE}")
        assert split_lines_by_rank(
            kernel.run_checked("%%distributed\ntrainer.global_rank, trainer.world_size").text
        ) == {0: ["(0, 2)"], 1: ["(1, 2)"]}
        for magic in "", "%%distributed\n", "":
            reply = kernel.interrupt_on_output("training", f"{magic}trainer.fit(model, data)")
            assert reply.error.startswith("Interrupt")
            assert "still running" not in reply.traceback
            kernel.assert_healthy()
        assert (
            kernel.evaluate_expression("trainer.global_step >= 55, 'mpi4py.MPI' in sys.modules")
            == "True False"
        )


@pytest.mark.slow
def test_fit_under_mpiexec_leaves_other_strategies_unpatched():
    source = ENDLESS_TRAINING_SOURCE.replace("max_epochs=-1", "max_steps=3") + (
        "trainer.fit(model, data)\n"
        "other = lightning.Trainer(strategy='ddp', devices=2).strategy.cluster_environment\n"
        "print(f'{trainer.world_size} {trainer.global_step} {type(other).__name__}')"
    )
    result = run_script(source, 2)
    assert result.stdout.count("2 3 MPIEnvironment") == 2, result.stderr


class CountingAlgorithm(nbdist.torch.Algorithm):
    """Counts its steps in its state."""

    def step(self, update):
        self.state["count"] = self.state.get("count", 0) + 1
        update()


@pytest.mark.parametrize(
    ("algorithm", "options"), [("bytegrad", {}), ("decentralized", {"communication_interval": 2})]
)
def test_algorithm_option_changes_weights(cluster, algorithm, options):
    """The weights are close to those of gradient averaging, but not equal."""
    model, baseline_model = Model(), Model()
    create_trainer(NbdistStrategy(cluster, algorithm=algorithm, **options)).fit(
        model, create_loader(4)
    )
    create_trainer(NbdistStrategy(cluster)).fit(baseline_model, create_loader(4))
    assert 1e-5 < (model.head.weight - baseline_model.head.weight).abs().max() < 0.1


def test_second_fit_resumes_algorithm_state(cluster):
    trainer, model = (
        create_trainer(NbdistStrategy(cluster, algorithm=CountingAlgorithm), max_epochs=1),
        Model(),
    )
    trainer.fit(model, create_loader(4))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, create_loader(4))
    trainer.save_checkpoint("saved.ckpt")
    saved = torch.load("saved.ckpt")["optimizer_states"][0]["algorithm"]
    assert saved == {
        "name": "CountingAlgorithm",
        "steps": trainer.global_step,
        "state": {"count": 6},
    }


def test_checkpoint_contains_algorithm_state(cluster, tmp_path):
    def fit_and_load_state(epochs, path=None):
        checkpoint = ModelCheckpoint(tmp_path, "last", enable_version_counter=False)
        strategy = NbdistStrategy(cluster, algorithm=CountingAlgorithm)
        trainer = create_trainer(
            strategy, max_epochs=epochs, callbacks=checkpoint, enable_checkpointing=True
        )
        trainer.fit(Model(), create_loader(4), ckpt_path=path)
        return torch.load(tmp_path / "last.ckpt", "cpu")["optimizer_states"][0]["algorithm"]

    assert fit_and_load_state(1) == {"name": "CountingAlgorithm", "steps": 3, "state": {"count": 3}}
    assert fit_and_load_state(2, tmp_path / "last.ckpt")["state"] == {"count": 6}
