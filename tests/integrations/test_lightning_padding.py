"""Padding never counts: loaders and losses give one process's answer, or an error."""

import warnings
from functools import partial

import lightning
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.testing import assert_close
from torch.utils.data import DataLoader

import nbdist
import nbdist.lightning

pytestmark = pytest.mark.filterwarnings("ignore")


def create_trainer(strategy="nbdist"):
    environment = lightning.fabric.plugins.environments.LightningEnvironment()
    return lightning.Trainer(
        strategy=strategy,
        plugins=[environment] if strategy == "auto" else None,  # else it initializes MPI
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


class StatefulLoader(DataLoader):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class Model(lightning.LightningModule):
    def __init__(self, compute_mean=torch.mean):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.compute_mean, self.outputs = compute_mean, []

    def training_step(self, batch):
        parts = batch if isinstance(batch, list) else [batch]
        return sum(self.compute_mean((self.weight - part).square()) for part in parts)

    def test_step(self, batch):
        self.outputs += (torch.cat(batch) if isinstance(batch, list) else batch).tolist()

    def on_test_epoch_end(self):
        self.log("sum", sum(self.outputs))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class IteratingModel(Model):
    def test_step(self, dataloader_iter):
        super().test_step(next(dataloader_iter)[0])

    def predict_step(self, dataloader_iter):
        return next(dataloader_iter)[0]


def create_loader(length, batch_size, loader_class=DataLoader, **options):
    return loader_class(torch.arange(length) + 1.0, batch_size, **options)


def compute_global_mean(losses):
    return nbdist.torch.reduce_loss(losses.sum(), len(losses))


def test_training_matches_one_process(lightning_cluster):
    def fit_model(strategy, compute_mean, loader):
        create_trainer(strategy).fit(model := Model(compute_mean), loader)
        return model.weight.item()

    def fit_models(strategy, scale, compute_mean):
        fit_on = partial(fit_model, strategy)
        return [
            fit_on(compute_mean, create_loader(5, 2 * scale)),
            fit_on(compute_mean, create_loader(7, 2 * scale)),
            fit_on(compute_mean, [create_loader(7, 2 * scale), create_loader(6, 2 * scale)]),
            fit_on(torch.mean, [create_loader(7, 2 * scale), create_loader(7, 2 * scale)]),
            fit_on(torch.mean, create_loader(6, 2 * scale, StatefulLoader)),
            fit_on(torch.mean, create_loader(5, 2 * scale, StatefulLoader, drop_last=True)),
        ]

    expected = fit_models("auto", 2, torch.mean)
    assert_close(
        lightning_cluster.run(fit_models, "nbdist", 1, compute_global_mean),
        [expected] * 2,
        rtol=1e-5,
        atol=1e-6,
    )


def test_reduce_loss_returns_no_padding(lightning_cluster):
    class CountingModel(Model):
        def test_step(self, batch):
            self.last_mean = nbdist.torch.reduce_loss(batch.sum() + 10 * nbdist.rank(), 1).item()

    def compute_last_mean():
        create_trainer().test(model := CountingModel(), create_loader(3, 1), verbose=False)
        return model.last_mean

    assert lightning_cluster.run(compute_last_mean) == [3, 3]


def test_scores_match_one_process(lightning_cluster):
    def compute_scores(strategy):
        return [
            create_trainer(strategy).test(model, loader, verbose=False)
            for model, loader in [
                (Model(), create_loader(5, 2, StatefulLoader)),
                (Model(), CombinedLoader([create_loader(5, 2), create_loader(9, 3)], "min_size")),
                (IteratingModel(), create_loader(6, 2)),
            ]
        ]

    assert lightning_cluster.run(compute_scores, "nbdist") == [compute_scores("auto")] * 2


def test_unavoidable_padding_is_refused(lightning_cluster):
    def run_trainers():
        stream = StatefulLoader(torch.utils.data.ChainDataset([]))
        for method, model, loader, remedy in [
            ("fit", Model(), create_loader(5, 2, StatefulLoader), "a multiple of 2"),
            ("fit", Model(), stream, "use_distributed_sampler=False"),
            ("fit", Model(), [create_loader(7, 2), create_loader(8, 2)], "drop_last=True"),
            ("test", IteratingModel(), create_loader(5, 2), "a multiple of 2"),
            ("predict", IteratingModel(), create_loader(4, 2), "take batch instead"),
        ]:
            with pytest.raises(nbdist.NbdistError, match=remedy):
                getattr(create_trainer(), method)(model, loader)

    lightning_cluster.run(run_trainers)
    with pytest.raises(nbdist.CellError, match="no sample left for this rank"):
        lightning_cluster.run(
            lambda: create_trainer().fit(Model(), [create_loader(5, 2), create_loader(8, 2)])
        )


def test_score_of_one_shard_warns(lightning_cluster):
    class MaximumModel(Model):
        def test_step(self, batch):
            self.outputs = [batch.max().item()]

    def list_warnings(model_class):
        with warnings.catch_warnings(record=True, action="always") as caught:
            create_trainer().test(model_class(), create_loader(8, 2), verbose=False)
        return [each for each in caught if "'sum' was logged outside" in str(each.message)]

    def count_warnings():
        return bool(list_warnings(MaximumModel)), bool(list_warnings(Model))

    assert lightning_cluster.run(count_warnings) == [(True, False)] * 2


def test_worker_seeding_reaches_the_iterated_loader(lightning_cluster):
    def get_seeded_rank():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PL_SEED_WORKERS", "1")
            (trainer := create_trainer()).fit(Model(), create_loader(4, 2))
        return trainer.train_dataloader._loader.worker_init_fn.keywords["rank"]

    assert lightning_cluster.run(get_seeded_rank) == [0, 1]
