"""A job fails at its end if its ranks' passes do not cover the same data together."""

import itertools

import pytest
import torch
import torch.distributed as dist
from support import run_script
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import nbdist
from nbdist.torch import DistributedOptimizer, ShardedSampler

pytestmark = pytest.mark.one_host

DATA = torch.arange(9.0)[:, None]
PARTIAL_PASS_MESSAGE = "part of 9 samples: rank 0 .* rank 1 did not start.*plain DataLoader"


@pytest.fixture
def cluster(two_rank_cluster):
    yield two_rank_cluster
    two_rank_cluster.run(lambda: dist.is_initialized() and dist.destroy_process_group())


def create_loader(batch_size=2, **options):
    return DataLoader(DATA, batch_size, sampler=ShardedSampler(DATA), **options)


def train_model(batches, **options):
    model = nn.Linear(1, 1)
    optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters()), model, **options)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
    nbdist.join()


@pytest.mark.parametrize(
    "create_batches",
    [
        create_loader,
        lambda: ShardedSampler(DATA),
        lambda: DataLoader(DATA, sampler=DistributedSampler(DATA)),
        lambda: DataLoader(DATA, None, sampler=BatchSampler(ShardedSampler(DATA), 9, False)),
    ],
)
@pytest.mark.parametrize("trains_first", [False, True])
def test_pass_on_one_rank_fails(cluster, create_batches, trains_first):
    def evaluate_on_first_rank():
        if trains_first:
            train_model(create_loader())
        if nbdist.rank() == 0:
            list(create_batches())

    with pytest.raises(nbdist.CellError, match=PARTIAL_PASS_MESSAGE):
        cluster.run(evaluate_on_first_rank)


def test_shard_of_excluded_rank_fails(cluster):
    with pytest.raises(nbdist.CellError, match=r"rank 1 did not start.*without --ranks"):
        cluster.options(ranks=[0]).run(lambda: list(DistributedSampler(DATA)))


def peek_at_only_batch():
    if nbdist.rank() == 0:
        len(loader := create_loader(batch_size=9))
        next(iter(loader))


def break_on_one_rank():
    for _ in create_loader():
        if nbdist.rank() == 1:
            break


def cycle_uneven_shards():
    loader = create_loader()
    train_model(itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), 18))
    list(loader)


def train_uneven_epoch_counts():
    def generate_batches():
        sampler = ShardedSampler(DATA, shuffle=True)
        for epoch in range(1 + 5 * nbdist.rank()):
            sampler.set_epoch(epoch)
            yield from DataLoader(DATA, 2, sampler=sampler)

    train_model(generate_batches())
    train_model(generate_batches(), algorithm="async")


@pytest.mark.parametrize(
    "program",
    [peek_at_only_batch, break_on_one_rank, cycle_uneven_shards, train_uneven_epoch_counts],
)
def test_legitimate_program_succeeds(cluster, program):
    cluster.run(program)


def test_failed_job_reports_only_its_error(cluster):
    with pytest.raises(nbdist.CellError, match=r"^rank 1 raised ZeroDivisionError"):
        cluster.run(lambda: 1 / 0 if nbdist.rank() else list(create_loader()))
    cluster.run(lambda: list(create_loader()))


@pytest.mark.parametrize(
    "consume_batches",
    [
        list,
        lambda loader: next(iter(loader)),
        lambda loader: train_model(loader, algorithm="async"),
    ],
    ids=["evaluation", "early break", "async"],
)
def test_conflict_without_averaging_fails(cluster, consume_batches):
    def run_on_rank():
        sampler = ShardedSampler(DATA, shuffle=True, seed=nbdist.rank())
        consume_batches(DataLoader(DATA, sampler=sampler))

    with pytest.raises(nbdist.CellError, match=r"seed=0.*seed=1.*same values"):
        cluster.run(run_on_rank)


@pytest.mark.slow
def test_libraries_on_one_rank_name_remedy(start_cluster):
    with start_cluster(2) as cluster:
        cluster.execute(
            "import accelerate, torch, torchmetrics, transformers\n"
            "metric = torchmetrics.MeanMetric(); metric.update(1)\n"
            "loader = accelerate.Accelerator().prepare(torch.utils.data.DataLoader(range(9)))"
        )
        with pytest.raises(nbdist.CellError, match=PARTIAL_PASS_MESSAGE):
            cluster.execute("if nbdist.rank() == 0: list(loader)")
        first_rank = cluster.options(ranks=[0])
        with pytest.raises(nbdist.CellError, match=r"--ranks excludes.*sync_on_compute=False"):
            first_rank.execute("metric.compute()")
        with pytest.raises(nbdist.CellError, match=r"--ranks excludes rank 1.*ordinary cell"):
            first_rank.execute(
                "arguments = transformers.TrainingArguments(dataloader_pin_memory=False)\n"
                "trainer = transformers.Trainer(torch.nn.Linear(1, 1), arguments)\n"
                "trainer.predict([{'input': torch.ones(1)}] * 4)"
            )


@pytest.mark.slow
def test_script_fails_after_pass_on_one_rank():
    source = """
        import nbdist, torch

        sampler = nbdist.torch.ShardedSampler(range(9))
        loader = torch.utils.data.DataLoader(range(9), sampler=sampler)
        list(loader)
        if nbdist.rank() == 0:
            list(loader)
    """
    result = run_script(source, 2)
    assert result.returncode != 0
    assert result.stderr.count("the script has covered only part of 9 samples") == 1
