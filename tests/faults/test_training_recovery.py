"""The ranks' training state is equal again after an error, an interrupt or drift."""

import signal
import warnings

import pytest
import torch
from support import get_failures
from torch import nn

import nbdist


def forbid_drift_repair():
    """Makes the drift warning an error, since the repair would hide a failure to synchronize."""
    return warnings.catch_warnings(action="error", category=UserWarning)


@pytest.mark.parametrize(
    "register_fault",
    ["inner.register_step_pre_hook(raise_once)", "inner.register_step_post_hook(raise_once)"],
)
def test_rank_with_incomplete_update_receives_peer_state(two_rank_cluster, register_fault):
    two_rank_cluster.execute(
        "import torch\nweight = torch.nn.Parameter(torch.zeros(1))\n"
        "inner = torch.optim.SGD([weight], 1)\n"
        "optimizer = nbdist.torch.DistributedOptimizer(inner)\n"
        "def raise_once(*_): weight.data += 100; hook.remove(); 1 / 0"
    )
    second_step = f"if nbdist.rank() == 0: hook = {register_fault}\noptimizer.step()"
    get_failures(two_rank_cluster, f"weight.backward(); optimizer.step()\n{second_step}")
    two_rank_cluster.execute("optimizer.zero_grad(); weight.backward(); optimizer.step()")
    assert [weight.item() for weight in two_rank_cluster.pull("weight")] == [-3, -3]


def test_diverged_schedulers_keep_weights_equal(three_rank_cluster):
    def run_on_rank():
        weight = nn.Parameter(torch.zeros(1))
        optimizer = nbdist.torch.DistributedOptimizer(torch.optim.Adam([weight]))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, total_steps=20)
        for batch_count in (3 + nbdist.rank(), 5):
            for step in range(batch_count):
                optimizer.zero_grad()
                (weight * step).backward()
                with forbid_drift_repair():
                    optimizer.step()
                scheduler.step()
            weight_before_join = weight.item()
            nbdist.join()
        return weight_before_join

    assert len(set(three_rank_cluster.run(run_on_rank))) == 1


def test_training_continues_after_peer_error(two_rank_cluster):
    two_rank_cluster.execute(
        "import torch\nweight = torch.nn.Parameter(torch.zeros(1))\n"
        "optimizer = nbdist.torch.DistributedOptimizer(torch.optim.SGD([weight], 1))"
    )
    failures = get_failures(two_rank_cluster, "assert nbdist.rank() == 0\nweight.sum().backward()")
    assert failures[0].name == "PeerError"
    two_rank_cluster.execute(
        "optimizer.zero_grad(); (weight * nbdist.rank()).backward(); optimizer.step()"
    )
    pulled = two_rank_cluster.pull_many(["weight", "optimizer"], rank=0)
    assert pulled["weight"].item() == -0.5
    assert type(pulled["optimizer"]) is torch.optim.SGD
    assert pulled["optimizer"].param_groups[0]["params"][0] is pulled["weight"]


def test_interrupt_is_deferred_until_update_ends(two_rank_cluster):
    def run_on_rank():
        weights = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
        inner = torch.optim.SGD(weights, 1)
        inner.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))
        optimizer = nbdist.torch.DistributedOptimizer(inner)
        sum(weights).backward()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
        return [weight.item() for weight in weights]

    assert two_rank_cluster.run(run_on_rank) == [[-1, -1]] * 2


@pytest.mark.parametrize("pass_count", [1, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.device
def test_weights_are_equal_after_interrupts_at_varying_times(two_rank_cluster, pass_count):
    two_rank_cluster.execute(
        "import torch\nmodel = torch.nn.Sequential(*[torch.nn.Linear(9, 9) for _ in range(9)])\n"
        "optimizer = nbdist.torch.DistributedOptimizer(\n"
        f"    torch.optim.Adam(model.parameters()), model, backward_passes_per_step={pass_count})"
    )
    loop = (
        "while True:\n"
        f"    for _ in range({pass_count}): model(torch.randn(9)).square().sum().backward()\n"
        "    optimizer.step(); model.zero_grad()"
    )
    for attempt in range(12):
        failures = get_failures(two_rank_cluster.options(timeout=0.02 + attempt / 300), loop)
        assert {failure.name for failure in failures.values()} <= {"KeyboardInterrupt", "PeerError"}
        torch.testing.assert_close(
            *(model.state_dict() for model in two_rank_cluster.pull("model")), rtol=0, atol=0
        )


def test_weight_drift_is_detected_and_repaired(two_rank_cluster):
    def run_on_rank():
        weight = nn.Parameter(torch.zeros(3))
        optimizer = nbdist.torch.DistributedOptimizer(torch.optim.SGD([weight], 1))
        weight.sum().backward()
        weight.grad += nbdist.rank()
        with pytest.warns(UserWarning, match="drifted apart"):
            optimizer.step()
        return weight.tolist()

    assert two_rank_cluster.run(run_on_rank) == [[-1] * 3] * 2


def test_scalers_stay_equal_after_join_and_failed_step(two_rank_cluster):
    two_rank_cluster.push(forbid_drift_repair=forbid_drift_repair)
    two_rank_cluster.execute(
        "import torch\nweight = torch.nn.Parameter(torch.zeros(1))\n"
        "optimizer = nbdist.torch.DistributedOptimizer(torch.optim.SGD([weight], 1))\n"
        "scaler = torch.amp.GradScaler(weight.device.type, growth_interval=2)\n"
        "def run_backward(): optimizer.zero_grad(); scaler.scale(weight.sum()).backward()\n"
        "def run_step():\n"
        "    with forbid_drift_repair(): run_backward(); scaler.step(optimizer); scaler.update()\n"
        "for _ in range(1 + 2 * nbdist.rank()): run_step()\n"
        "nbdist.join(); run_step()"
    )
    get_failures(
        two_rank_cluster, "run_backward()\nif nbdist.rank(): scaler.unscale_(optimizer)\n1 / 0"
    )
    two_rank_cluster.execute("run_step(); result = weight.item(), scaler.get_scale()")
    assert two_rank_cluster.pull("result") == [(-5, 2**18)] * 2
