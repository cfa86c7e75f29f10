"""After one rank fails at any line of a training loop, running the loop again trains one model."""

import copy
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support import get_failures
from torch import nn

import nbdist

pytestmark = pytest.mark.slow


class InjectedError(Exception):
    pass


class FailingBackward(torch.autograd.Function):
    """Adds a line that runs in the middle of `backward()`."""

    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        x = FailingBackward.apply(self.first(x))
        return self.second(x.tanh())


def create_training(kind):
    torch.manual_seed(0)
    model = wrapped = Network()
    if kind in ("ddp", "ddp_gloo"):
        wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-5)
    elif kind in ("fsdp", "fsdp_gloo", "hsdp"):
        from torch.distributed.fsdp import fully_shard

        shape, names = ((2, 1), ("replicate", "shard")) if kind == "hsdp" else ((2,), None)
        mesh = dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=names)
        for module in model.first, model.second, model:
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    optimizer.register_step_pre_hook(run_inside_step)
    optimizer.register_step_post_hook(run_inside_step)
    if kind == "optimizer":
        optimizer = nbdist.torch.DistributedOptimizer(optimizer, model)
    elif kind in ("horovod", "adasum"):
        import nbdist.horovod as hvd

        hvd.init()
        op = hvd.Adasum if kind == "adasum" else hvd.Average
        optimizer = hvd.DistributedOptimizer(optimizer, op=op)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, g) for g in (0.999, 0.998)]
    return SimpleNamespace(
        model=model,
        wrapped=wrapped,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.ChainedScheduler(schedulers),
        scaler=torch.amp.GradScaler("cpu", 4.0, growth_factor=1.01, growth_interval=1),
    )


def run_inside_step(*_):
    return None


def train(training, ranks, step_count=2):
    x = torch.cat([torch.linspace(-1, rank + 1, 8).view(2, 4) for rank in ranks])
    for _ in range(step_count):
        training.optimizer.zero_grad()
        loss = (training.wrapped(x) - 1).square().mean()
        training.scaler.scale(loss).backward()
        training.scaler.unscale_(training.optimizer)
        training.scaler.step(training.optimizer)
        training.scaler.update()
        training.scheduler.step()


def train_until_line(training, line_index, failing_rank):
    """Raises before the `line_index`-th line that the loop, the model or a hook executes."""
    remaining_count = line_index
    traced = (train, run_inside_step, Network.forward, FailingBackward.backward)
    traced_names = {function.__code__.co_qualname for function in traced}

    def trace(frame, event, _):
        nonlocal remaining_count
        if frame.f_code.co_qualname not in traced_names:
            return None
        remaining_count -= event == "line"
        if remaining_count < 0:
            raise InjectedError
        return trace

    sys.settrace(trace if nbdist.rank() == failing_rank else None)
    try:
        train(training, [nbdist.rank()])
    finally:
        sys.settrace(None)


def capture_state(training):
    def gather(tensor):
        return (tensor.full_tensor() if hasattr(tensor, "device_mesh") else tensor).detach().clone()

    optimizer = training.optimizer
    parameters = optimizer.param_groups[0]["params"]
    return {
        "weights": [gather(p) for p in parameters],
        "momenta": [gather(optimizer.state[p]["momentum_buffer"]) for p in parameters],
        "lr": optimizer.param_groups[0]["lr"],
        "scheduler": copy.deepcopy(training.scheduler.state_dict()),
        "scaler": training.scaler.state_dict(),
    }


def train_again(training):
    with warnings.catch_warnings(action="error", category=UserWarning):  # a repair of drift
        before = capture_state(training)
        train(training, [nbdist.rank()])
        return before, capture_state(training)


def train_in_one_process(state):
    training = create_training("plain")
    train(training, [0, 1], step_count=1)
    with torch.no_grad():
        parameters = training.model.parameters()
        for p, weight, momentum in zip(parameters, state["weights"], state["momenta"], strict=True):
            p.copy_(weight)
            training.optimizer.state[p]["momentum_buffer"].copy_(momentum)
    training.optimizer.param_groups[0]["lr"] = state["lr"]
    training.scheduler.load_state_dict(copy.deepcopy(state["scheduler"]))
    training.scaler.load_state_dict(state["scaler"])
    train(training, [0, 1])
    return capture_state(training)


def assert_states_close(actual, expected, ignored=(), **tolerances):
    for name in expected.keys() - set(ignored):
        if name in ("weights", "momenta"):
            torch.testing.assert_close(actual[name], expected[name], **tolerances)
        else:
            assert actual[name] == expected[name], name


def fail_at_every_line(cluster, kind, failing_rank):
    cluster.push(
        create_training=create_training,
        train=train,
        train_until_line=train_until_line,
        train_again=train_again,
    )
    cluster.execute(f"training = create_training({kind!r}); train(training, [nbdist.rank()])")
    for line_index in range(17):  # one iteration and the start of the next
        failures = get_failures(
            cluster, f"train_until_line(training, {line_index}, {failing_rank})"
        )
        assert failures[failing_rank].name == "InjectedError"
        cluster.execute("states = train_again(training)")
        (before, after), (_, peer_after) = cluster.pull("states")
        ignored = ["momenta"] if kind == "adasum" else []  # each rank has its own
        assert_states_close(peer_after, after, ignored, rtol=0, atol=0)
        if kind != "adasum":
            assert_states_close(after, train_in_one_process(before))
    cluster.execute("del training")


@pytest.mark.parametrize(
    ("kind", "failing_rank"),
    [(kind, 0) for kind in ("optimizer", "ddp", "adasum", "hsdp")]
    + [(kind, 1) for kind in ("optimizer", "ddp", "horovod", "fsdp")],
)
def test_loop_trains_one_model_after_failure(two_rank_cluster, kind, failing_rank):
    two_rank_cluster.execute("nbdist.torch.init()")
    fail_at_every_line(two_rank_cluster, kind, failing_rank)


def test_loop_on_gloo_trains_one_model_after_failure(private_cluster):
    private_cluster.execute("import torch; torch.distributed.init_process_group('gloo')")
    for kind in "ddp_gloo", "fsdp_gloo":
        fail_at_every_line(private_cluster.options(timeout=60), kind, failing_rank=1)
