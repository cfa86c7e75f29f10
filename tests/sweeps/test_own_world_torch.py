"""torch and its libraries in jobs with their own world. The oracle is one process."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from own_world_support import run_own_world
lazy from own_world_training import Training

import nbdist

pytestmark = pytest.mark.slow

IMPORTS = "from own_world_training import *\n"
DISJOINT_RANKS = [0], [1, 2]
UNUSED_PACKAGES = "comet_ml", "datasets", "sklearn"
"""Transformers imports them if it can, which doubles its import time."""


@pytest.fixture(scope="module")
def cluster(start_cluster):
    with start_cluster(3) as cluster:
        cluster.execute(f"import gc, sys; sys.modules.update(dict.fromkeys({UNUSED_PACKAGES}))")
        yield cluster
        cluster.execute("gc.freeze()")  # or each rank's exit collects its large heap


def run_trials(cluster, code, partitions=DISJOINT_RANKS):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda ranks: run_own_world(cluster, ranks, IMPORTS + code), partitions))


def test_torch_is_first_imported_in_a_trial(cluster):
    run_trials(cluster, "Training('optimizer').train_epochs(); train_with_algorithms()")
    run_trials(cluster, "assert not dist.is_initialized(); train_on_backend('gloo')")
    cluster.execute("assert not dist.is_initialized()")


@pytest.mark.parametrize("backend", ["nbdist", "gloo"])
def test_notebook_models_train_after_trials(cluster, backend):
    cluster.execute(
        f"{IMPORTS}import nbdist.torch; dist.init_process_group({backend!r})\n"
        "trainings = [Training(kind) for kind in ('optimizer', 'ddp', 'fsdp')]"
    )
    train_notebook_models = "for training in trainings: training.train_epochs()"
    cluster.execute(train_notebook_models)
    run_trials(cluster, "Training('ddp').train_epochs()")  # the notebook's initialization suffices
    run_trials(cluster, "train_on_backend('gloo', destroys=True)")
    run_trials(cluster, "train_on_backend('nbdist')", [[0, 1]])
    run_trials(cluster, "train_on_backend('gloo')", [[0, 1, 2]])
    failing_trial = (
        f"dist.init_process_group({backend!r}); training = Training('ddp')\n"
        "1 / nbdist.rank(); training.train_epochs()"
    )
    with pytest.raises(nbdist.CellError, match="rank 0 raised ZeroDivisionError"):
        run_trials(cluster, failing_trial, [[1, 2]])
    endless_trial = "training = Training('fsdp')\nwhile True: training.train_epochs(1)"
    with pytest.raises(nbdist.CellError, match="timed out"):
        run_own_world(cluster, [1, 2], endless_trial, timeout_seconds=0.3)
    run_trials(cluster, "train_on_backend('gloo')", [[1, 2]])
    with pytest.raises(nbdist.CellError, match="trial or task"):
        run_trials(cluster, "trainings[2].model.weight.full_tensor()", [[0, 1, 2]])
    cluster.execute(f"assert dist.get_backend() == {backend!r}\n{train_notebook_models}")
    cluster.execute("dist.barrier(dist.new_group(backend='gloo')); dist.destroy_process_group()")


def test_notebook_loaders_cover_the_data_in_a_trial(cluster):
    cluster.execute(
        f"{IMPORTS}samplers = nbdist.torch.ShardedSampler(DATA, shuffle=True), "
        "DistributedSampler(DATA)\nfor sampler in samplers: sampler.set_epoch(1)"
    )
    check_coverage = (
        "for sampler in samplers:\n"
        "    assert sorted(sum(nbdist.allgather_object(list(sampler)), [])) == list(range(12))\n"
    )
    run_trials(cluster, f"{check_coverage}    sampler.set_epoch(2 + nbdist.size())")
    cluster.execute(f"{check_coverage}dist.destroy_process_group()")


def test_wrapping_in_a_trial_finds_and_spares_the_notebooks_objects(cluster):
    cluster.execute(
        f"{IMPORTS}original = build_model(nbdist.rank() + 10); norm = nn.BatchNorm1d(4)"
    )
    code = (
        "optimizer = nbdist.torch.DistributedOptimizer(build_optimizer(norm))\n"
        "assert optimizer._replica.model is norm; del optimizer\n"
        "DistributedDataParallel(copy.deepcopy(original));"
    )
    for _ in range(2):  # the second uses the first one's scan of the heap
        run_trials(cluster, code)
    cluster.execute("assert original.weight.equal(build_model(nbdist.rank() + 10).weight)")


def test_trial_releases_its_cycles_and_descriptors(cluster):
    cluster.execute(f"{IMPORTS}import psutil, weakref; models, descriptor_counts = [], []")
    code = (
        "assert not any(model() for model in models)\n"
        "descriptor_counts.append(psutil.Process().num_fds())\n"
        "dist.init_process_group('gloo'); cycle = Training('ddp'); cycle.owner = cycle\n"
        "cycle.train_epochs(); models.append(weakref.ref(cycle.model)); del cycle"
    )
    for _ in range(5):
        run_trials(cluster, code, [[1, 2]])
    cluster.execute("assert len(set(descriptor_counts[1:])) <= 1, descriptor_counts")


def test_sweep_leaves_the_notebooks_model_trainable(cluster):
    def fit_model(kind):
        Training(kind).train_epochs()

    cluster.execute(f"{IMPORTS}nbdist.torch.init(); training = Training('fsdp')")
    space = {"kind": ["optimizer", "ddp", "fsdp"]}
    for ranks_per_trial in 1, 2:
        sweep = nbdist.run_sweep(fit_model, space, ranks_per_trial=ranks_per_trial, cluster=cluster)
        assert [run.status for run in sweep.runs] == ["finished"] * 3
        cluster.execute("training.train_epochs()")


@pytest.mark.parametrize(
    "call",
    [
        "train_with_accelerate()",
        "train_with_ignite()",
        "train_with_transformers()",
        "train_with_lightning('nbdist')",
    ],
)
def test_library_sees_each_world(cluster, call):
    """The first trials import the library, and the later ones follow its use in the notebook."""
    run_trials(cluster, call)
    cluster.execute(call)
    run_trials(cluster, call, [[0, 2], [1]])
    cluster.execute(call)


def test_loader_that_accelerate_sharded_for_the_notebook_is_refused(cluster):
    cluster.execute(f"{IMPORTS}loader = train_with_accelerate().prepare(build_loader())")
    with pytest.raises(nbdist.CellError, match="sharded this loader for 3 ranks"):
        run_trials(cluster, "train_with_accelerate(); list(loader)", [[1, 2]])


def test_plain_trainer_is_rank_zero_in_each_trial(cluster):
    run_trials(cluster, "train_with_lightning('auto')", [[0], [1], [2]])
    cluster.execute("check_lightning_rank()")
