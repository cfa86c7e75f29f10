"""The algorithms, of which the synchronous ones are compared with `simulation`."""

import copy
import time

import numpy as np
import pytest
import torch
from simulation import (
    LEARNING_RATE,
    STEP_COUNT,
    WEIGHT_COUNT,
    WEIGHT_DECAY,
    compute_gradient,
    simulate_training,
)
from support import CliqueLayout, get_failures
from torch import nn

import nbdist


def build_optimizer(name, adamw=False, **options):
    initial_weights = torch.tensor(np.linspace(-1, 1, WEIGHT_COUNT))
    weights = [nn.Parameter(part.clone()) for part in initial_weights.split([30, 7])]
    if name == "qadam":
        optimizer_class = torch.optim.AdamW if adamw else torch.optim.Adam
        inner = optimizer_class(weights, LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    else:  # a bucket stores parameters in reverse order
        inner = torch.optim.SGD(weights[::-1] if name == "bytegrad" else weights, LEARNING_RATE)
    return weights, nbdist.torch.DistributedOptimizer(inner, algorithm=name, **options)


def run_steps(weights, optimizer, steps):
    """Yields the flattened weights after each step."""
    for step in steps:
        optimizer.zero_grad()
        x = torch.cat(weights)
        x.backward(torch.tensor(compute_gradient(x.numpy(force=True), nbdist.rank(), step)))
        optimizer.step()
        yield torch.cat(weights).numpy(force=True)


def assert_matches_simulation(results, name, options):
    """`results` holds each rank's averaging group, and its weights after each step."""
    averaging_groups = sorted({ranks for ranks, _ in results})
    expected = np.array(list(simulate_training(name, averaging_groups, **options)))
    for ranks, history in results:
        np.testing.assert_allclose(history, expected[:, averaging_groups.index(ranks)], atol=1e-5)


CASES = [
    ("bytegrad", {}),
    ("decentralized", {}),
    ("decentralized", {"peer_selection_mode": "shift_one", "communication_interval": 2}),
    ("low_precision_decentralized", {}),
    ("low_precision_decentralized", {"communication_interval": 3}),
    ("qadam", {"warmup_steps": 3}),
    ("qadam", {"warmup_steps": 2, "adamw": True}),
]


@pytest.mark.parametrize(
    "size",
    [2, *(pytest.param(size, marks=pytest.mark.slow) for size in (4, CliqueLayout(3)))],
    ids=str,
)
@pytest.mark.parametrize(("name", "options"), CASES)
def test_each_step_matches_simulation(get_shared_cluster, size, name, options):
    def run_on_rank():
        weights, optimizer = build_optimizer(name, **options)
        history = list(run_steps(weights, optimizer, range(STEP_COUNT)))
        return optimizer.algorithm.averaging_group.ranks, history

    results = get_shared_cluster(size).run(run_on_rank)
    spans_hosts = "MPI between" in get_shared_cluster(size).status()[0].transport
    assert len({ranks for ranks, _ in results}) == (2 if spans_hosts else size)
    assert_matches_simulation(results, name, options)


@pytest.mark.one_host
def test_hierarchical_algorithm_averages_exactly_within_host(two_rank_cluster):
    def run_on_rank():
        weights, optimizer = build_optimizer("decentralized", hierarchical=True)
        history = list(run_steps(weights, optimizer, range(STEP_COUNT)))
        return optimizer.algorithm.averaging_group.ranks, history

    results = two_rank_cluster.run(run_on_rank)
    assert [ranks for ranks, _ in results] == [(0, 1)] * 2
    assert_matches_simulation(results, "decentralized", {})


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "options"), [*CASES, ("async", {"warmup_steps": STEP_COUNT})])
def test_state_dict_resumes_exactly(get_shared_cluster, size, name, options):
    def run_on_rank():
        weights, optimizer = build_optimizer(name, **options)
        list(run_steps(weights, optimizer, range(5)))
        saved = copy.deepcopy((weights, optimizer.state_dict()))
        *_, uninterrupted = run_steps(weights, optimizer, range(5, STEP_COUNT))
        weights, optimizer = build_optimizer(name, **options)
        for weight, saved_weight in zip(weights, saved[0], strict=True):
            weight.data.copy_(saved_weight)
        optimizer.load_state_dict(saved[1])
        *_, resumed = run_steps(weights, optimizer, range(5, STEP_COUNT))
        np.testing.assert_array_equal(resumed, uninterrupted)
        return optimizer.algorithm.steps

    assert get_shared_cluster(size).run(run_on_rank) == [STEP_COUNT] * size


def test_average_weights_gives_all_ranks_the_mean(three_rank_cluster):
    def run_on_rank():
        weights, optimizer = build_optimizer("low_precision_decentralized", hierarchical=False)
        *_, before = run_steps(weights, optimizer, range(3))
        optimizer.average_weights()
        return before, torch.cat(weights).numpy(force=True)

    before, after = zip(*three_rank_cluster.run(run_on_rank), strict=True)
    assert not np.allclose(before[0], before[1])
    np.testing.assert_allclose(after, [np.mean(before, 0)] * 3)


ASYNC_SETUP_CELL = """
import time, torch
x = torch.nn.Parameter(torch.zeros(5, dtype=torch.double))
inner = torch.optim.SGD([x], 1)
optimizer = nbdist.torch.DistributedOptimizer(inner, algorithm="async", sync_interval_ms=1)
total_update, was_averaged = 0, False
def run_step():
    global was_averaged
    optimizer.zero_grad(); (-x.sum() * nbdist.rank()).backward(); optimizer.step()
    was_averaged |= x[0].item() != optimizer.algorithm.steps * nbdist.rank()
    time.sleep(0.001)
"""


def test_async_preserves_sum_and_ends_cell_with_equal_weights(three_rank_cluster, tmp_path):
    three_rank_cluster.execute(ASYNC_SETUP_CELL)
    three_rank_cluster.push(done_file=tmp_path / "done_file")
    three_rank_cluster.execute("""
        run_step()
        while nbdist.rank() == 0 and not done_file.exists(): time.sleep(0.01)  # blocks no peer
        for _ in range(20 * nbdist.rank()): run_step()
        done_file.touch()
        while not was_averaged: run_step()
        total_update = optimizer.algorithm.steps * nbdist.rank()
    """)
    mean = sum(three_rank_cluster.pull("total_update")) / 3
    np.testing.assert_allclose(
        [x.tolist() for x in three_rank_cluster.pull("x")], np.full((3, 5), mean)
    )


@pytest.mark.parametrize("last_statement", ["assert nbdist.rank() != 1", "while True: run_step()"])
def test_async_stops_after_error_or_interrupt(three_rank_cluster, last_statement):
    three_rank_cluster.execute(ASYNC_SETUP_CELL)
    get_failures(
        three_rank_cluster.options(timeout=1), f"for _ in range(30): run_step()\n{last_statement}"
    )
    weights_after_failure = three_rank_cluster.pull("x")
    time.sleep(0.05)
    torch.testing.assert_close(three_rank_cluster.pull("x"), weights_after_failure, rtol=0, atol=0)
    three_rank_cluster.execute("for _ in range(5): run_step()")
    first, *others = three_rank_cluster.pull("x")
    torch.testing.assert_close(others, [first] * 2)


@pytest.mark.parametrize(
    ("first_statement", "last_statement"),
    [("run_step()", "nbdist.join()"), ("pass", "optimizer.average_weights()")],
)
def test_async_continues_averaging_with_finished_rank(
    two_rank_cluster, first_statement, last_statement
):
    two_rank_cluster.execute(ASYNC_SETUP_CELL)
    two_rank_cluster.options(timeout=20).execute(f"""
        {first_statement}
        for _ in range(3 * nbdist.rank()):
            while True:
                before = x[0].item()
                run_step()
                if abs(x[0].item() - before - 1) > 1e-6: break
        nbdist.allreduce(1) if nbdist.rank() and "join" in {last_statement!r} else None
        {last_statement}
    """)
    torch.testing.assert_close(*two_rank_cluster.pull("x"), rtol=0, atol=0)


def test_async_averages_layer_unfrozen_at_different_steps(two_rank_cluster):
    def run_on_rank():
        weights, optimizer = build_optimizer("async", sync_interval_ms=0)
        weights[1].requires_grad_(False)
        list(run_steps(weights, optimizer, range(3 + 40 * nbdist.rank())))
        weights[1].requires_grad_(True)
        list(run_steps(weights, optimizer, [0]))
        nbdist.join()
        return weights

    torch.testing.assert_close(*two_rank_cluster.run(run_on_rank), rtol=0, atol=0)


def test_async_pending_round_does_not_modify_loaded_weights(two_rank_cluster):
    def run_on_rank():
        weights, optimizer = build_optimizer("async")
        list(run_steps(weights, optimizer, [0]))
        weights[0].data.fill_(7 + nbdist.rank())  # unequal, so that averaging would change them
        optimizer.load_state_dict(optimizer.state_dict())
        nbdist.join()  # finishes any round that is still pending
        return weights[0].unique().tolist()

    assert two_rank_cluster.run(run_on_rank) == [[7], [8]]


def test_qadam_keeps_state_per_parameter_and_skips_unused_ones(two_rank_cluster):
    def run_on_rank():
        small, large, unused = weights = [nn.Parameter(torch.ones(4)) for _ in range(3)]
        inner = torch.optim.AdamW(weights, 0.01, weight_decay=0.1)
        optimizer = nbdist.torch.DistributedOptimizer(inner, algorithm="qadam", warmup_steps=2)
        for step in range(6):
            small.requires_grad_(step < 4), large.requires_grad_(step < 2 or step >= 4)
            optimizer.zero_grad()
            (small + 1000 * large).sum().backward()
            optimizer.step()
        return [small[0].item(), large[0].item(), unused[0].item()]

    after_four_steps = 0.999**4 - 0.01 * sum(0.999**n for n in range(4))
    np.testing.assert_allclose(
        two_rank_cluster.run(run_on_rank), [[after_four_steps] * 2 + [1]] * 2, atol=1e-4
    )


@pytest.mark.slow
def test_algorithm_state_and_buffers_survive_restart_and_averaging(private_cluster):
    private_cluster.execute("""
        import torch

        class StepCounter(nbdist.torch.Algorithm):
            def __init__(self):
                self.state = {"count": 10}

            def step(self, update):
                self.state["count"] += 1

        model = torch.nn.BatchNorm1d(1)
        inner = torch.optim.SGD(model.parameters())
        optimizer = nbdist.torch.DistributedOptimizer(inner, model, algorithm=StepCounter)
        optimizer.step()
    """)
    private_cluster.restart(keep=["model", "optimizer"])
    private_cluster.execute("""
        model.running_mean += nbdist.rank()
        optimizer.average_weights()
        result = optimizer.algorithm.state, optimizer.algorithm.steps, model.running_mean.item()
    """)
    assert private_cluster.pull("result") == [({"count": 11}, 1, 0.5)] * 2


def test_load_state_dict_accepts_live_state_and_ignores_other_algorithms(two_rank_cluster):
    class StatefulAlgorithm(nbdist.torch.Algorithm):
        def __init__(self, initial_state):
            self.initial_state, self.state = initial_state, {"kept": 1}

        def step(self, update):
            self.state["anchor"] = self.initial_state

        def reset(self):
            self.state.pop("anchor", None)

    def run_on_rank():
        weights, optimizer = build_optimizer(StatefulAlgorithm, initial_state=0.5)
        list(run_steps(weights, optimizer, [0]))
        optimizer.load_state_dict(optimizer.state_dict())
        reloaded_state = dict(optimizer.algorithm.state)
        optimizer.load_state_dict(build_optimizer("decentralized")[1].state_dict())
        return reloaded_state, optimizer.algorithm.state

    assert two_rank_cluster.run(run_on_rank) == [({"kept": 1, "anchor": 0.5}, {"kept": 1})] * 2


def test_quantised_mean_accepts_non_contiguous_matrix(two_rank_cluster):
    def run_on_rank():
        x = torch.full([3, 4], float(nbdist.rank())).t()
        nbdist.torch.quantised_mean(x, nbdist.new_group([0, 1]))
        return x.unique().tolist()

    assert two_rank_cluster.run(run_on_rank) == [[0.5], [0.5]]


def test_algorithm_defined_in_cell_exchanges_gradients(two_rank_cluster):
    two_rank_cluster.execute("""
        import torch

        class SignSGD(nbdist.torch.Algorithm):
            weights_agree = True

            def __init__(self, scale):
                self.scale = scale

            def exchange_gradients(self, bucket):
                votes = nbdist.allreduce(bucket.sign().to(torch.int8), group=self.peers)
                bucket.copy_(votes.sign() * self.scale)

        result = []
        for algorithm, options in (SignSGD, {"scale": 2}), (SignSGD(2), {}):
            x, unused, rare = (torch.nn.Parameter(torch.zeros(3)) for _ in range(3))
            inner = torch.optim.SGD([x, unused, rare], 1)
            optimizer = nbdist.torch.DistributedOptimizer(inner, algorithm=algorithm, **options)
            (x + rare if nbdist.rank() else x).backward(torch.tensor([5, -5, nbdist.rank() - 0.5]))
            optimizer.step()
            result.append((x.tolist(), unused.grad, rare.tolist()))
    """)
    assert two_rank_cluster.pull("result") == [[([-2, 2, 0], None, [-2, 2, -2])] * 2] * 2


@pytest.mark.parametrize("calls_unscale", [False, True])
@pytest.mark.parametrize("name", ["bytegrad", "decentralized", "qadam"])
def test_overflow_on_one_rank_skips_step_on_all(two_rank_cluster, name, calls_unscale):
    def run_on_rank():
        x = nn.Parameter(torch.zeros(4))
        inner = torch.optim.Adam([x], fused=True)
        optimizer = nbdist.torch.DistributedOptimizer(inner, algorithm=name)
        scaler, history = torch.amp.GradScaler(x.device.type), []
        for factor in 1, [1, torch.inf][nbdist.rank()], 1:
            optimizer.zero_grad()
            scaler.scale(x.sum() * factor).backward()
            if calls_unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            history.append(round(1000 * x[0].item()))
        return history, scaler.get_scale()

    assert two_rank_cluster.run(run_on_rank) == [([-1, -1, -2], 2**15)] * 2


def test_state_is_resynchronized_after_failed_step(three_rank_cluster):
    three_rank_cluster.push(build_optimizer=build_optimizer, run_steps=run_steps)
    three_rank_cluster.execute("""
        weights, optimizer = build_optimizer("low_precision_decentralized", hierarchical=False)
        list(run_steps(weights, optimizer, range(2)))
        def raise_once(*_): hook.remove(); 1 / 0
        if nbdist.rank() == 1: hook = optimizer.optimizer.register_step_pre_hook(raise_once)
    """)
    get_failures(three_rank_cluster, "list(run_steps(weights, optimizer, [2]))")
    three_rank_cluster.execute("optimizer.synchronize()")
    first, *others = three_rank_cluster.pull("weights")
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)
    three_rank_cluster.execute("""
        list(run_steps(weights, optimizer, range(2, 5)))
        published = optimizer.algorithm.state["w"]
        neighbours = optimizer.algorithm._neighbour_weights
    """)
    published = three_rank_cluster.pull("published")
    expected = [(published[rank - 1], published[(rank + 1) % 3]) for rank in range(3)]
    torch.testing.assert_close(three_rank_cluster.pull("neighbours"), expected)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("sgd, algorithm='fast'", "bytegrad, decentralized"),
        ("sgd, warmup_steps=3", "gradient_allreduce got an unexpected keyword argument 'warmup"),
        ("sgd, algorithm='async', hierarchical=True", "options: sync_interval_ms, warmup_steps"),
        ("sgd, algorithm='QAdam '", "algorithm='qadam': optimizer must be Adam or AdamW, got SGD"),
        ("Adam(params, amsgrad=True), algorithm='qadam'", "amsgrad"),
        ("Adam(params), algorithm='qadam', warmup_steps=0", "warmup_steps must be"),
        ("LBFGS(params), algorithm='decentralized'", "LBFGS"),
        ("sgd, algorithm='bytegrad', compression='fp16'", "compression='fp16' requires"),
        (
            "sgd, torch.nn.Embedding(2, 2, sparse=True), algorithm='bytegrad'",
            "sparse gradients require",
        ),
        (
            "sgd, algorithm='decentralized', peer_selection_mode='shift_one', hierarchical=False",
            "even number of peers, got 3",
        ),
        (
            "sgd, algorithm='decentralized', communication_interval=1 + nbdist.rank()",
            "different optimizers",
        ),
    ],
)
def test_unsupported_configuration_raises(three_rank_cluster, arguments, expected_message):
    three_rank_cluster.execute(
        "import torch; from torch.optim import *\n"
        "params = [torch.ones(1, requires_grad=True)]; sgd = SGD(params, 1)"
    )
    failures = get_failures(three_rank_cluster, f"nbdist.torch.DistributedOptimizer({arguments})")
    assert expected_message in failures[0].message


def test_join_raises_with_synchronous_algorithm(two_rank_cluster):
    def run_on_rank():
        weights, optimizer = build_optimizer("decentralized")
        list(run_steps(weights, optimizer, range(1 + nbdist.rank())))
        nbdist.join()

    message = get_failures(two_rank_cluster, run_on_rank)[0].message
    assert "join() is not supported with algorithm='decentralized'" in message
