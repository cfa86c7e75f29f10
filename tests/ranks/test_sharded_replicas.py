"""A cell never ends in silence with an FSDP2 model whose ranks disagree."""

import pytest

import nbdist

pytestmark = pytest.mark.one_host

SETUP = """
import torch, torch.distributed as dist, nbdist.torch
from torch import nn
from torch.distributed.fsdp import fully_shard

def create_sharded_model(shape):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    mesh = dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    return fully_shard(model, mesh=mesh, ignored_params={model[1].bias})

def load_ones(model):
    model[0].load_state_dict({k: torch.ones_like(v) for k, v in model[0].state_dict().items()})

nbdist.torch.init()
"""
FSDP_SHAPE, HSDP_SHAPE = (1, 2), (2, 1)


@pytest.fixture
def cluster(two_rank_cluster):
    two_rank_cluster.execute(SETUP)
    yield two_rank_cluster
    two_rank_cluster.execute(
        "import gc; del sharded_model; gc.collect(); dist.destroy_process_group()"
    )


def read_output(capsys):
    return "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("shape", "change", "tensor"),
    [
        (HSDP_SHAPE, "load_ones(sharded_model)", "[0].weight.to_local()"),
        (HSDP_SHAPE, "sharded_model[0].weight.data.fill_(1)", "[0].weight.to_local()"),
        (FSDP_SHAPE, "sharded_model[1].running_mean.fill_(1)", "[1].running_mean"),
    ],
)
def test_replicated_tensors_follow_changed_rank(cluster, capsys, shape, change, tensor):
    cluster.execute(f"sharded_model = create_sharded_model({shape})")
    assert "differ" not in read_output(capsys)
    cluster.execute(f"if nbdist.rank() == 1: {change}")
    assert "state of rank 1" in read_output(capsys)
    cluster.execute(f"assert (sharded_model{tensor} == 1).all()")


def test_ignored_parameters_are_reported_and_kept(cluster, capsys):
    cluster.execute(f"sharded_model = create_sharded_model({FSDP_SHAPE})")
    cluster.execute("nn.init.constant_(sharded_model[1].bias, nbdist.rank())")
    assert "ignores now differ" in read_output(capsys)
    cluster.execute("assert (sharded_model[1].bias == nbdist.rank()).all()")


def test_no_shard_is_updated_if_a_rank_fails_before_the_step(cluster):
    cluster.execute(f"""
        sharded_model = create_sharded_model({FSDP_SHAPE})
        initial_weight = sharded_model[0].weight.full_tensor().clone()
        sharded_optimizer = torch.optim.SGD(sharded_model.parameters(), 0.5, weight_decay=1)
        sharded_model(torch.eye(2)).sum().backward()
    """)
    with pytest.raises(nbdist.CellError, match="ZeroDivisionError"):
        cluster.execute("1 / nbdist.rank(); sharded_optimizer.step()")
    cluster.execute("assert sharded_model[0].weight.full_tensor().equal(initial_weight)")
    cluster.execute("del sharded_optimizer")


def test_load_on_one_rank_fails(cluster):
    message = r"only on rank 0\..*broadcast_from_rank0"
    with pytest.raises(nbdist.CellError, match=message):
        cluster.execute(
            f"sharded_model = create_sharded_model({FSDP_SHAPE})\n"
            "if nbdist.rank() == 0: load_ones(sharded_model)"
        )
    with pytest.raises(nbdist.CellError, match=message):
        cluster.options(ranks=[0]).execute("load_ones(sharded_model)")
    cluster.execute("""
        from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
        full_state = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)).state_dict()
        set_model_state_dict(
            sharded_model,
            {} if nbdist.rank() else full_state,
            options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True),
        )
    """)
    cluster.options(ranks=[0]).execute(
        "with torch.no_grad(): sharded_model[0].bias.to_local().zero_()"
    )


def test_sampler_conflict_fails_first_reduction(cluster):
    with pytest.raises(nbdist.CellError, match=r"raised MismatchError.*seed=0.*seed=1"):
        cluster.execute(f"""
            sharded_model = create_sharded_model({FSDP_SHAPE})
            for _ in nbdist.torch.ShardedSampler(range(4), shuffle=True, seed=nbdist.rank()):
                sharded_model(torch.randn(4, 2)).sum().backward()
        """)
