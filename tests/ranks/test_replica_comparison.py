"""Replicas that differ at the end of a cell are reported and repaired, and only those."""

import copy
import warnings

import pytest
import torch
from support import get_failures
from torch import nn

import nbdist

WRAPPERS = {
    "optimizer": "wrapped = model; optimizer = nbdist.torch.DistributedOptimizer(optimizer, model)",
    "ddp": "wrapped = torch.nn.parallel.DistributedDataParallel(model)",
}
SETUP_CELL = """
import copy, torch
nbdist.torch.init(); nbdist.seed(0)
model = torch.nn.Linear(2, 1, bias=False)
target = copy.deepcopy(model)
optimizer = torch.optim.SGD(model.parameters(), 0.25)
{wrapper}
def run_step():
    optimizer.zero_grad()
    wrapped(torch.full((2,), 4.0 * nbdist.rank())).backward()
    optimizer.step()
"""
NOTICE = "now differ between"


@pytest.fixture(params=WRAPPERS)
def cluster(request, two_rank_cluster):
    two_rank_cluster.execute(SETUP_CELL.format(wrapper=WRAPPERS[request.param]))
    yield two_rank_cluster
    two_rank_cluster.execute("del model, wrapped, optimizer, target")


def read_output(capsys):
    return "".join(capsys.readouterr())


def pull_weights(cluster, name="model"):
    cluster.execute(f"values = {name}.weight.flatten().tolist()")
    return cluster.pull("values")


@pytest.mark.parametrize("is_partial_cell", [True, False])
@pytest.mark.parametrize(
    ("rank", "statement"),
    [
        (0, "model.load_state_dict({'weight': torch.ones(1, 2)})"),
        (1, "model.load_state_dict({'weight': torch.ones(1, 2)})"),
        (1, "model.weight.data.fill_(1)"),
    ],
)
def test_weights_loaded_on_one_rank_reach_all(cluster, capsys, rank, statement, is_partial_cell):
    cluster.execute("for _ in range(3): run_step()")
    assert NOTICE not in read_output(capsys)
    view = cluster.options(ranks=[rank]) if is_partial_cell else cluster
    view.execute(f"if nbdist.rank() == {rank}: {statement}")
    output = read_output(capsys)
    assert NOTICE in output
    assert f"state of rank {rank}" in output
    cluster.execute("run_step()")
    assert pull_weights(cluster) == [[0.5, 0.5]] * 2
    assert NOTICE not in read_output(capsys)


def test_weights_loaded_after_training_in_the_same_cell_reach_all(cluster):
    cluster.execute("run_step()\nif nbdist.rank() == 1: torch.nn.init.ones_(model.weight)")
    assert pull_weights(cluster) == [[1, 1]] * 2


def test_unmodified_weights_are_not_read_or_reported(cluster, capsys):
    cluster.execute("""
        run_step()
        from unittest import mock
        from nbdist.torch.recovery import base
        patcher = mock.patch.object(base, "compute_checksum", wraps=base.compute_checksum)
    """)
    cluster.execute("spy = patcher.start()")
    cluster.options(ranks=[1]).execute("model(torch.ones(2))")
    cluster.execute("patcher.stop(); call_count = spy.call_count")
    assert cluster.pull("call_count") == [0, 0]
    assert NOTICE not in read_output(capsys)


def test_typo_does_not_disturb_a_step_that_spans_cells(cluster):
    cluster.execute("torch.nn.init.ones_(model.weight); run_step(); run_step()")
    get_failures(cluster, "modle")
    cluster.options(ranks=[0]).execute("with torch.no_grad(): wrapped(torch.ones(2))")
    cluster.execute("optimizer.zero_grad(); loss = wrapped(torch.full((2,), 4.0 * nbdist.rank()))")
    get_failures(cluster, "modle")
    cluster.execute("loss.backward()")
    get_failures(cluster, "modle")
    cluster.execute("optimizer.step()")
    assert pull_weights(cluster) == [[-0.5, -0.5]] * 2
    get_failures(cluster, "modle")
    cluster.options(ranks=[0]).execute("wrapped(torch.ones(2))")


def test_incompatible_replicas_do_not_fail_the_next_cell(cluster, capsys):
    cluster.options(ranks=[1]).execute("model.double()")
    cluster.execute("pass")
    assert "left as they are" in read_output(capsys)


def test_copy_made_before_wrapping_gets_the_broadcast_weights(cluster):
    weights = pull_weights(cluster)
    assert pull_weights(cluster, "target") == [weights[0]] * 2


@pytest.mark.parametrize(
    "wrapper",
    [
        "wrapped, independent = model, nbdist.torch.Algorithm\n"
        "optimizer = nbdist.torch.DistributedOptimizer(optimizer, algorithm=independent)",
        "from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook\n"
        f"{WRAPPERS['ddp']}; wrapped.register_comm_hook(None, noop_hook)",
    ],
    ids=WRAPPERS,
)
def test_replicas_that_differ_by_design_are_kept(two_rank_cluster, capsys, wrapper):
    two_rank_cluster.execute(SETUP_CELL.format(wrapper=wrapper))
    two_rank_cluster.execute("torch.nn.init.ones_(model.weight); run_step()")
    get_failures(two_rank_cluster, "modle")
    assert pull_weights(two_rank_cluster) == [[1, 1], [0, 0]]
    assert NOTICE not in read_output(capsys)
    two_rank_cluster.execute("del model, wrapped, optimizer, target")


def test_only_copies_follow_the_broadcast(two_rank_cluster):
    def run_on_rank():
        nbdist.seed(1)
        model, unrelated = (nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)) for _ in range(2))
        nn.init.constant_(model[1].bias, 1 - nbdist.rank())
        layer_copy, expected = copy.deepcopy(model[0]), copy.deepcopy(unrelated.state_dict())
        with warnings.catch_warnings(action="error", category=UserWarning):
            nbdist.torch.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
        torch.testing.assert_close(layer_copy.state_dict(), model[0].state_dict(), rtol=0, atol=0)
        torch.testing.assert_close(unrelated.state_dict(), expected, rtol=0, atol=0)

    two_rank_cluster.run(run_on_rank)


def test_search_for_copies_skips_freed_storage(two_rank_cluster):
    def run_on_rank():
        nbdist.seed(3)
        model, freed = nn.Linear(3, 3), torch.ones(3, 3)
        freed.untyped_storage().resize_(0)  # as FSDP does with unsharded parameters
        nbdist.torch.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
        return model.weight.tolist()

    first, second = two_rank_cluster.run(run_on_rank)
    assert first == second


def test_copy_that_the_root_lacks_is_reported(two_rank_cluster):
    def run_on_rank():
        nbdist.seed(2)
        model = nn.Linear(3, 3)
        _target = copy.deepcopy(model)
        if nbdist.rank() == 0:
            model.reset_parameters()
        with warnings.catch_warnings(record=True, action="always") as caught:
            nbdist.torch.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
        return any("keeps this rank's own weights" in str(each.message) for each in caught)

    assert two_rank_cluster.run(run_on_rank) == [False, True]


def test_horovod_broadcast_reaches_copies_and_may_follow_wrapping(two_rank_cluster, capsys):
    wrapper = "import nbdist.horovod as hvd; hvd.init()\n"
    wrapper += "wrapped = hvd.DistributedOptimizer(optimizer)"
    two_rank_cluster.execute(SETUP_CELL.format(wrapper=wrapper))
    first, second = pull_weights(two_rank_cluster)
    assert first != second
    two_rank_cluster.execute("hvd.broadcast_parameters(model.state_dict(), root_rank=1)")
    assert pull_weights(two_rank_cluster, "target") == [second] * 2
    assert NOTICE not in read_output(capsys)
    two_rank_cluster.execute("del model, wrapped, optimizer, target")


def test_subgroup_optimizer_does_not_hide_the_shared_one(two_rank_cluster):
    wrapper = (
        "if nbdist.rank(): local = nbdist.torch.DistributedOptimizer(\n"
        "    torch.optim.SGD(torch.nn.Linear(1, 1).parameters()), group=nbdist.new_group([1]))\n"
    )
    two_rank_cluster.execute(SETUP_CELL.format(wrapper=wrapper + WRAPPERS["optimizer"]))
    two_rank_cluster.options(ranks=[1]).execute("torch.nn.init.ones_(model.weight)")
    assert pull_weights(two_rank_cluster) == [[1, 1]] * 2
    two_rank_cluster.execute("model = wrapped = optimizer = target = local = None")


@pytest.mark.parametrize("rank", [0, 1])
def test_checkpoint_of_two_optimizers_loaded_on_one_rank(two_rank_cluster, capsys, rank):
    two_rank_cluster.execute("""
        import copy, torch
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
        optimizers = [
            nbdist.torch.DistributedOptimizer(torch.optim.Adam(layer.parameters(), 0.1), model)
            for layer in model
        ]
        def run_steps():
            for _ in range(3):
                model.zero_grad()
                (model(torch.ones(2) + nbdist.rank()) - 5).square().backward()
                for optimizer in optimizers:
                    optimizer.step()
            return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
        run_steps()
        checkpoint = copy.deepcopy([each.state_dict() for each in (model, *optimizers)])
        expected = run_steps()
    """)
    two_rank_cluster.options(ranks=[rank]).execute(
        "for each, state in zip((model, *optimizers), checkpoint): each.load_state_dict(state)"
    )
    two_rank_cluster.execute("values = run_steps(); del model, optimizers")
    assert two_rank_cluster.pull("values") == two_rank_cluster.pull("expected")
    assert read_output(capsys).count(NOTICE) == 1


def test_tensor_copies_follow_the_broadcast_but_data_does_not(two_rank_cluster):
    def run_on_rank():
        nbdist.seed(3)
        model = nn.Linear(3, 3)
        moving_average = [parameter.detach().clone() for parameter in model.parameters()]
        nbdist.torch.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
        torch.testing.assert_close(moving_average, list(model.parameters()), rtol=0, atol=0)
        data = torch.randn(4, 2)
        expected = data.tolist()
        nbdist.torch.DistributedOptimizer(torch.optim.SGD([nn.Parameter(data.clone())]))
        assert data.tolist() == expected

    two_rank_cluster.run(run_on_rank)
