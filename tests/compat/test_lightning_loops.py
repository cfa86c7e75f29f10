"""Fails when Lightning changes the private names that our hooks on its loops rely on."""

from collections import Counter
from contextlib import ExitStack, nullcontext
from unittest import mock

import lightning
import pytest
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader

from nbdist.compat import lightning_loops, lightning_results
from nbdist.compat.torch_loader import copy_loader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*LeafSpec")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        self.log("value", batch.mean(), on_epoch=True)
        return self.weight * batch.sum()

    def validation_step(self, batch):
        pass

    def predict_step(self, batch, batch_idx):
        return batch_idx

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def create_trainer(callbacks=()):
    return lightning.Trainer(
        accelerator="cpu",
        plugins=LightningEnvironment(),
        max_epochs=1,
        logger=False,
        callbacks=list(callbacks),
        num_sanity_val_steps=0,
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def test_loop_hooks_are_called_and_removed(tmp_path):
    listener = mock.Mock()
    listener.create_loaders.side_effect = nullcontext
    listener.run_step.side_effect = lambda step, *args: step(*args)
    listener.end_epoch.side_effect = nullcontext
    listener.prepare_loader.side_effect = lambda loader, stage: loader
    listener.get_batch_index.side_effect = lambda index: index + 10
    trainer = create_trainer([ModelCheckpoint(tmp_path), EarlyStopping("value")])
    loader = DataLoader(torch.arange(2.0))
    with ExitStack() as hooks:
        lightning_loops.install_loop_hooks(hooks, trainer, listener)
        lightning_loops.install_prediction_hooks(hooks, trainer, list, lambda x: [x[0][::-1]])
        trainer.fit(Model(), loader, loader)
        assert trainer.predict(Model(), loader) == [11, 10]
    counts = Counter(name for name, _, _ in listener.method_calls)
    assert counts.pop("synchronize_metrics") > 0
    assert counts == {
        "create_loaders": 3,
        "prepare_loader": 3,
        "run_step": 6,
        "begin_batch": 6,
        "end_batch": 4,
        "get_batch_index": 4,
        "end_epoch": 3,
    }
    assert trainer.predict(Model(), loader) == [0, 1]
    assert lightning_loops.uses_distributed_sampler(trainer)


def test_logged_values_can_be_discarded_and_overwritten():
    class OverwritingModel(Model):
        def on_train_epoch_end(self):
            results, key = lightning_results.get_results(trainer, True), "training_step.value"
            metric = lightning_results.read_metric(results, key)
            assert (metric.epoch_value, metric.epoch_weight, metric.step_value) == (0.5, 2, 2)
            metric.epoch_value = torch.tensor(7.0)
            lightning_results.write_metric(trainer, results, key, metric)

    trainer = create_trainer()
    with ExitStack() as hooks:
        lightning_results.install_log_hook(hooks, trainer, lambda *_: trainer.global_step < 2)
        trainer.fit(OverwritingModel(), DataLoader(torch.arange(3.0)))
    assert trainer.callback_metrics["value_epoch"] == 7


def test_loader_copy_has_its_own_batch_sampler():
    loader = DataLoader(range(3))
    assert [batch.tolist() for batch in copy_loader(loader, batch_sampler=[[2, 0]])] == [[2, 0]]
    assert len(list(loader)) == 3
