"""Fails when Lightning changes the private names that nbdist.compat.lightning relies on."""

import sys
from contextlib import ExitStack
from operator import attrgetter
from unittest import mock

import lightning
import pytest
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.loggers import CometLogger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from torch.utils.data import DataLoader

from nbdist.compat import lightning as compat

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*LeafSpec")


class Model(lightning.LightningModule):
    """Logs each batch's index, and records whether the batch only accumulates gradients."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.is_accumulating_by_batch = []

    def training_step(self, batch, batch_index):
        self.is_accumulating_by_batch.append(compat.is_accumulating_gradients(self.trainer))
        self.log("batch_index", float(batch_index))
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def create_trainer(strategy="auto", **options):
    """The explicit environment keeps Lightning from initializing MPI to detect one."""
    defaults = {
        "accelerator": "cpu",
        "plugins": LightningEnvironment(),
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return lightning.Trainer(strategy=strategy, **defaults | options)


def fit_five_batches(trainer):
    trainer.fit(model := Model(), DataLoader(torch.ones(5, 1)))
    return model


def test_connector_patch_applies_only_to_matching_strategy(monkeypatch):
    names = "__init__", "_choose_and_init_cluster_environment", "_set_devices_flag_if_auto_passed"
    for name in names:
        monkeypatch.setattr(_AcceleratorConnector, name, getattr(_AcceleratorConnector, name))
    monkeypatch.setattr(
        "lightning.pytorch.accelerators.CPUAccelerator.auto_device_count", lambda _: 4
    )
    environment = LightningEnvironment()
    compat.patch_accelerator_connector(
        lambda strategy: strategy == "ddp", lambda: environment, lambda: True
    )
    matching, other = create_trainer("ddp"), create_trainer("ddp_spawn")
    assert matching.strategy.cluster_environment is environment
    assert other.strategy.cluster_environment is not environment
    assert (matching.num_devices, other.num_devices) == (1, 4)


def test_trainer_calls_launcher_property():
    class RecordingLauncher(compat.BaseLauncher):
        is_interactive_compatible = True

        def launch(self, function, *args, trainer):
            calls.append((args[0], trainer))

        def kill(self, signum):
            pass

    class Strategy(DDPStrategy):
        launcher = RecordingLauncher()

    calls, trainer = [], create_trainer(Strategy())
    model = fit_five_batches(trainer)
    assert calls == [(model, trainer)]


@pytest.mark.parametrize("log_every_n_steps", [1, 2, 50])
def test_metrics_hook_is_called_once_per_optimizer_step(log_every_n_steps):
    trainer = create_trainer(accumulate_grad_batches=2, log_every_n_steps=log_every_n_steps)
    points = []

    def record_metrics(metrics, step):
        points.extend((step, value.item()) for value in metrics.values())

    with ExitStack() as hooks:
        compat.install_metrics_hook(hooks, trainer, record_metrics)
        model = fit_five_batches(trainer)
    assert model.is_accumulating_by_batch == [True, False, True, False, False]
    assert points == [(0, 1), (1, 3), (2, 4)]

    trainer.fit_loop.max_epochs = 2
    fit_five_batches(trainer)
    assert (trainer.global_step, len(points)) == (6, 3)


def test_progress_attributes_transfer_counters_and_metrics():
    source, target = create_trainer(), create_trainer()
    fit_five_batches(source)
    for path, attributes in compat.get_progress_attributes(source).items():
        assert attributes.keys() <= vars(attrgetter(path)(target)).keys()
        vars(attrgetter(path)(target)).update(attributes)
    assert (target.global_step, target.current_epoch) == (5, 1)
    assert target.fit_loop.state_dict() == source.fit_loop.state_dict()
    assert target.callback_metrics == {"batch_index": 4}


def test_tear_down_trainer_tears_down_strategy():
    trainer = create_trainer()
    trainer.strategy.teardown = mock.Mock()
    compat.tear_down_trainer(trainer)
    trainer.strategy.teardown.assert_called_once()


@pytest.mark.parametrize("sync_batchnorm", [False, True])
def test_layer_sync_is_suspended_and_restored(sync_batchnorm):
    strategy = create_trainer("ddp", sync_batchnorm=sync_batchnorm).strategy
    with compat.suspend_layer_sync(strategy) as was_enabled:
        assert (was_enabled, strategy._layer_sync) == (sync_batchnorm, None)
    assert bool(strategy._layer_sync) == sync_batchnorm


def test_comet_logger_api_key_is_hidden_and_experiment_is_replaced(monkeypatch):
    monkeypatch.setitem(sys.modules, "comet_ml", mock.MagicMock())
    monkeypatch.setattr("lightning.pytorch.loggers.comet._COMET_AVAILABLE", True)
    logger = CometLogger(api_key="fake-key")
    with compat.hide_comet_api_keys([logger]):
        assert "fake-key" not in repr(logger.__getstate__())
    assert "fake-key" in repr(logger.__getstate__())
    compat.set_comet_experiment(logger, experiment := mock.Mock())
    assert logger.experiment is experiment
