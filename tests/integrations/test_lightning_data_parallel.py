"""Tests that the ranks' loops see and report what a Trainer in one process does."""

import random
import re
import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, random_split

import nbdist
from nbdist.lightning import NbdistStrategy

pytestmark = pytest.mark.filterwarnings("ignore")
RANK_COUNT = 2


@pytest.fixture
def cluster(lightning_cluster):
    return lightning_cluster


def create_trainer(strategy, **options):
    defaults = {
        "max_epochs": 2,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    # "auto" would initialize MPI in this process, to detect a cluster.
    environment = lightning.fabric.plugins.environments.LightningEnvironment()
    plugins = [environment] if strategy == "auto" else None
    return lightning.Trainer(strategy=strategy, plugins=plugins, **defaults | options)


class Model(lightning.LightningModule):
    """Its weight is a moving average of the samples, so it depends on their order."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = []

    def training_step(self, batch):
        self.seen += batch.tolist()
        loss = (self.weight - batch).square().mean()
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("error", (self.weight - batch).abs().mean())

    def predict_step(self, batch, batch_index, dataloader_idx=0):
        return batch_index, batch.tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Stream(IterableDataset):
    def __init__(self, length, kind="plain"):
        self.length, self.kind = length, kind

    def __iter__(self):
        values = [float(value) for value in range(self.length)]
        if self.kind == "sharded":
            return islice(values, nbdist.rank(), None, nbdist.size())
        if self.kind != "plain":
            (random if self.kind == "shuffled" else random.Random()).shuffle(values)
        return iter(values)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (torch.arange(13.0), {}),
        (torch.arange(15.0), {}),
        (torch.arange(15.0), {"drop_last": True}),
        (torch.arange(13.0), {"shuffle": True}),
        pytest.param(torch.arange(13.0), {"num_workers": 1}, marks=pytest.mark.slow),
        (Stream(13), {}),
        (Stream(15), {}),
    ],
    ids=["padded", "uneven", "drop_last", "shuffled", "workers", "padded_stream", "uneven_stream"],
)
def test_fit_matches_joined_batches(cluster, data, options):
    def fit_model(strategy, batch_size):
        torch.manual_seed(0)
        trainer, model = create_trainer(strategy), Model()
        trainer.fit(model, DataLoader(data, batch_size, **options))
        return model.weight, sorted(model.seen), trainer.global_step, trainer.callback_metrics

    assert_close(
        fit_model(NbdistStrategy(cluster), 2),
        fit_model("auto", 2 * RANK_COUNT),
        check_dtype=False,
        rtol=1e-5,
        atol=1e-5,
    )


@pytest.mark.parametrize("kind", ["num_nodes", "even", "uneven", "sharded", "shuffled"])
def test_each_sample_is_trained_once_on_ranks(cluster, kind):
    def fit_on_rank():
        data, sampler = torch.arange(13.0), None
        if kind in ("even", "uneven"):
            sampler = nbdist.torch.ShardedSampler(data, shuffle=kind == "even")
        elif kind != "num_nodes":
            data = Stream(13, kind)
        model = Model()
        create_trainer(NbdistStrategy(), num_nodes=3).fit(
            model, DataLoader(data, 2, sampler=sampler)
        )
        return model.seen

    first, second = cluster.run(fit_on_rank)
    assert sorted(first + second) == sorted(2 * list(range(13)))


def test_ambiguous_data_is_refused(cluster):
    def fit_on_rank():
        for data, message in [
            (Stream(40, "unseeded"), "whether the IterableDataset"),
            (torch.arange(8.0).roll(nbdist.rank()), "data set differs between ranks"),
        ]:
            with pytest.raises(nbdist.MismatchError, match=message):
                create_trainer(NbdistStrategy()).fit(Model(), DataLoader(data, 20))

    cluster.run(fit_on_rank)


class Scorer(lightning.LightningModule):
    """Scores in each of the usual ways."""

    def __init__(self):
        super().__init__()
        self.mean, self.values = torchmetrics.MeanMetric(), torchmetrics.CatMetric()
        self.outputs, self.by_parity = [], defaultdict(list)
        self.total, self.histogram, self.squares = 0, Counter(), {}

    def test_step(self, batch, batch_index, dataloader_idx=0):
        self.log("mean", batch.mean())
        self.log("max", batch.max(), reduce_fx="max")
        self.log("count", float(len(batch)), reduce_fx="sum", sync_dist=True)
        if batch_index == 1:
            self.log("second_batch", batch.sum())
        self.mean.update(batch)
        self.values.update(batch)
        self.outputs.append(batch)
        self.total += len(batch)
        for value in batch.int().tolist():
            self.by_parity[value % 2].append(value)
            self.histogram[value % 3] += 1
            self.squares[value] = value**2

    def on_test_epoch_end(self):
        self.log("median", torch.cat(self.outputs).median())
        self.log("total", float(self.total), reduce_fx="sum", sync_dist=True)
        self.log("metric_mean", self.mean)
        self.log("metric_sum", self.values.compute().sum())


@pytest.mark.parametrize("lengths", [[1], [5], [7, 1, 6]])
def test_scores_and_outputs_cover_all_samples(cluster, lengths):
    def score(strategy):
        model, loaders = Scorer(), [DataLoader(torch.arange(n) ** 2.0 + 1, 2) for n in lengths]
        results = create_trainer(strategy).test(model, loaders, verbose=False)
        return results, model.outputs, model.total, model.by_parity, model.histogram, model.squares

    expected = score("auto")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*differed between ranks")
        assert_close(score(NbdistStrategy(cluster)), expected, rtol=1e-6, atol=0)
    for results in cluster.run(lambda: score(NbdistStrategy())[0]):
        assert_close(results, expected[0], rtol=1e-6, atol=0)


def test_hook_that_gathers_outputs_finds_no_duplicates(cluster):
    class GatheringModel(Model):
        def test_step(self, batch):
            self.seen += batch.tolist()
            self.last_value = batch[-1]

        def on_test_epoch_end(self):
            self.gathered = sorted(self.all_gather(torch.tensor(self.seen)).flatten().tolist())

    with pytest.warns(UserWarning, match="^GatheringModel.last_value differed between ranks"):
        create_trainer(NbdistStrategy(cluster)).test(
            model := GatheringModel(), DataLoader(range(8), 2)
        )
    assert model.gathered == model.seen == list(range(8))


@pytest.mark.parametrize(
    "options",
    [
        {"monitor": "error"},
        {"monitor": "loss_epoch"},
        {"monitor": "loss", "every_n_train_steps": 1},
    ],
)
def test_ranks_agree_on_best_checkpoint(cluster, tmp_path, options):
    def find_best_name(strategy, batch_size):
        directory = tmp_path / str(batch_size)
        checkpoint = ModelCheckpoint(directory, "{step}{error:.2f}{loss:.2f}", **options)
        trainer = create_trainer(
            strategy, callbacks=checkpoint, enable_checkpointing=True, max_epochs=4
        )
        validation_loader = DataLoader(torch.tensor([0.0, 9.0, 5.0]))
        trainer.fit(Model(), DataLoader(torch.arange(9.0), batch_size), validation_loader)
        return Path(checkpoint.best_model_path).name

    expected = find_best_name("auto", RANK_COUNT)
    assert cluster.run(lambda: find_best_name(NbdistStrategy(), 1)) == [expected] * RANK_COUNT


@pytest.mark.one_host
def test_predictions_and_written_files_are_complete(cluster, tmp_path):
    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, model, *args):
            self.append_line(args)

        def write_on_epoch_end(self, trainer, model, *args):
            self.append_line(args)

        def append_line(self, value):
            with self.path.open("a") as file:
                print(re.sub(r", device='.*?'", "", str(value)), file=file)

    def predict(create_strategy, name):
        writer = Writer("batch_and_epoch")
        writer.path = tmp_path / name
        loaders = [DataLoader(data, 2) for data in (range(9), range(1), Stream(5))]
        return create_trainer(create_strategy(), callbacks=writer).predict(Model(), loaders[:2]), (
            create_trainer(create_strategy()).predict(Model(), loaders[2])
        )

    expected = predict(lambda: "auto", "expected")
    assert predict(lambda: NbdistStrategy(cluster), "kernel") == expected
    assert cluster.run(lambda: predict(NbdistStrategy, "ranks")) == [expected] * RANK_COUNT
    assert len({path.read_text() for path in tmp_path.glob("[ekr]*") if path.is_file()}) == 1


@pytest.mark.parametrize("is_from_kernel", [True, False])
def test_ranks_share_split_but_not_noise(cluster, is_from_kernel):
    class NoisyModel(Model):
        def setup(self, stage):
            self.split = random_split(torch.arange(40.0), [32, 8])[0]

        def train_dataloader(self):
            self.subset = random_split(self.split, [8, 24])[0]
            return DataLoader(self.subset, 2)

        def on_train_end(self):
            self.noises = nbdist.allgather_object((torch.rand(()).item(), random.random()))
            self.samples = nbdist.allgather_object([value.item() for value in self.subset])

    def fit_model(strategy):
        create_trainer(strategy, reload_dataloaders_every_n_epochs=1).fit(model := NoisyModel())
        return model.noises, model.samples

    noises, samples = (
        fit_model(NbdistStrategy(cluster))
        if is_from_kernel
        else cluster.run(fit_model, "nbdist")[0]
    )
    assert samples[0] == samples[1]
    assert len({*noises[0], *noises[1]}) == 4


def test_attributes_return_to_their_own_callback(cluster):
    class Recorder(lightning.Callback):
        def __init__(self, name):
            self.name, self.names = name, shared_lists.setdefault(name, [])

        def on_train_end(self, trainer, model):
            self.names.append(self.name)
            self.ordered = OrderedDict(name=deque([self.name]))
            self.record = SimpleNamespace(path=Path(self.name), shape=torch.Size([2]))

    shared_lists = {}
    callbacks = [Recorder("first"), Recorder("second")]
    create_trainer(NbdistStrategy(cluster), callbacks=list(callbacks)).fit(
        Model(), DataLoader(range(4))
    )
    for callback, name in zip(callbacks, ["first", "second"], strict=True):
        assert (callback.ordered["name"][0], callback.record.path) == (name, Path(name))
        assert shared_lists[name] == [name]


def test_stale_result_does_not_reach_another_model(cluster, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("nbdist.lightning.launcher._pull_trainer_result", lambda *_: None)
        create_trainer(NbdistStrategy(cluster)).fit(Model(), DataLoader(range(4)))
    model = Model()
    model.unpicklable = (value for value in ())
    with pytest.raises(Exception, match="generator"):
        create_trainer(NbdistStrategy(cluster)).fit(model, DataLoader(range(4)))
    assert (model.weight.item(), model.seen) == (0, [])


def test_accelerator_is_chosen_on_ranks(cluster, monkeypatch):
    """The kernel claims to have a GPU, and the ranks must use what they have."""

    class DeviceModel(Model):
        def predict_step(self, batch):
            return self.device.type == nbdist.torch.device().type

    with monkeypatch.context() as patch:
        patch.setattr("lightning.pytorch.accelerators.cuda.num_cuda_devices", lambda: 1)
        patch.setattr("lightning.fabric.accelerators.cuda.num_cuda_devices", lambda: 1)
        trainer = create_trainer(NbdistStrategy(cluster))
    assert trainer.strategy.root_device.type == "cuda"
    assert trainer.predict(DeviceModel(), DataLoader(range(2))) == [True, True]
    create_trainer(NbdistStrategy(cluster), accelerator="gpu")  # the kernel needs none


@pytest.mark.slow
def test_compiled_module_trains(cluster):
    model, expected = Model(), Model()
    trainer = create_trainer(NbdistStrategy(cluster))
    trainer.fit(torch.compile(model, backend="eager"), DataLoader(torch.arange(8.0), 2))
    create_trainer("auto").fit(expected, DataLoader(torch.arange(8.0), 2 * RANK_COUNT))
    assert_close(model.weight, expected.weight)


def test_fit_after_one_rank_failed_has_equal_counters(cluster):
    class FailingModel(Model):
        fails = True

        def lr_scheduler_step(self, scheduler, metric):
            assert not (self.fails and (self.global_step, self.global_rank) == (2, 1))
            scheduler.step()

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def fit_on_rank(fails):
        state = vars(nbdist.lightning).setdefault("test_state", {})
        if fails:
            state |= {"trainer": create_trainer("nbdist"), "model": FailingModel()}
        trainer, model = state["trainer"], state["model"]
        model.fails = fails
        trainer.fit(model, DataLoader(torch.arange(8.0)))
        return (
            model.weight.item(),
            trainer.global_step,
            trainer.lr_scheduler_configs[0].scheduler.last_epoch,
        )

    with pytest.raises(nbdist.CellError):
        cluster.run(fit_on_rank, True)
    first, second = cluster.run(fit_on_rank, False)
    assert first == second
