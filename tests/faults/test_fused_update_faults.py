"""After an interrupt or a death in the fused kernel, training ends with an unbroken run's bits."""

import os
import signal
from contextlib import contextmanager
from unittest import mock

import pytest
from support import get_failures, wait_until
lazy import seeded_training
lazy import torch

import nbdist

pytestmark = pytest.mark.slow

LEARNING_RATE = 0.1
SETUP_CELL = f"""
from seeded_training import create_training, get_step_count, train_until_step
model, optimizer = create_training({LEARNING_RATE})
train_until_step(model, optimizer, 2)
"""


@pytest.fixture(
    scope="module", params=[{}, {"name": "fused", "detached": True}], ids=["owned", "detached"]
)
def shared_cluster(request, start_cluster):
    cluster = start_cluster(2, **request.param)
    yield cluster
    cluster.stop()


@pytest.fixture(name="cluster")
def prepare_training_cluster(shared_cluster):
    @contextmanager
    def patch_fused_kernel(callback):
        """Calls `callback(step_count)` between the step counter's increment and the update.

        A step hook would disable the fused update.
        """
        import torch

        def run_kernel(*args, **kwargs):
            callback(int(args[5][0]))
            kernel(*args, **kwargs)

        kernel = torch._fused_adamw_
        with mock.patch.object(torch, "_fused_adamw_", run_kernel):
            yield

    shared_cluster.push(patch_fused_kernel=patch_fused_kernel)
    shared_cluster.execute(SETUP_CELL)
    return shared_cluster


def push_kill_callback(cluster, directory, rank_by_step):
    def kill_once(step_count):
        marker_path = directory / f"killed-{step_count}"
        if rank_by_step.get(step_count) == nbdist.rank() and not marker_path.exists():
            marker_path.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    cluster.push(kill_once=kill_once)


def assert_ranks_match_oracle(cluster, step_count):
    for rank in range(cluster.size):
        variables = cluster.pull_many(["model", "optimizer"], rank=rank)
        seeded_training.assert_matches_oracle(**variables, lr=LEARNING_RATE, step_count=step_count)


def test_oracle_distinguishes_the_fused_update_from_the_loop():
    fused_weight, loop_weight = (
        seeded_training.train_in_one_process(LEARNING_RATE, 9, fused)[0].weight
        for fused in (True, False)
    )
    torch.testing.assert_close(fused_weight, loop_weight)
    assert not fused_weight.equal(loop_weight)


@pytest.mark.parametrize("interrupt_count", [1, 2])
def test_stop_leaves_a_complete_update(cluster, tmp_path, interrupt_count):
    def wait_for_interrupts(step_count):
        if step_count == 5:
            (tmp_path / f"ready-{nbdist.rank()}").touch()
            wait_until((tmp_path / "interrupted").exists, 120)

    cluster.push(wait_for_interrupts=wait_for_interrupts)
    cluster.execute_in_background(
        "with patch_fused_kernel(wait_for_interrupts): train_until_step(model, optimizer, 10**9)"
    )
    try:
        wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2, 120)
    finally:
        for _ in range(interrupt_count):
            cluster.interrupt()
        (tmp_path / "interrupted").touch()
    with pytest.raises(KeyboardInterrupt):
        cluster.wait()
    wait_until(lambda: all(status.state == "idle" for status in cluster.status()), 120)

    cluster.execute("step_count = get_step_count(optimizer)")
    step_count = cluster.pull("step_count", rank=0)
    assert step_count >= 5
    assert_ranks_match_oracle(cluster, step_count)
    cluster.execute("train_until_step(model, optimizer, step_count + 4)")
    assert_ranks_match_oracle(cluster, step_count + 4)


def test_keep_all_continues_from_the_survivor(cluster, tmp_path):
    push_kill_callback(cluster, tmp_path, {5: 0})
    get_failures(
        cluster, "with patch_fused_kernel(kill_once): train_until_step(model, optimizer, 9)"
    )
    cluster.restart(keep_all=True)
    cluster.execute("assert get_step_count(optimizer) in (4, 5)")
    cluster.execute("train_until_step(model, optimizer, 9)")
    assert_ranks_match_oracle(cluster, 9)


def test_max_restarts_continues_from_variables_and_then_from_a_checkpoint(cluster, tmp_path):
    push_kill_callback(cluster, tmp_path, {4: 1, 8: 0})
    cluster.options(max_restarts=2).execute(
        "saved = nbdist.torch.load_checkpoint(model=model, optimizer=optimizer)\n"
        "first_step = get_step_count(optimizer)\n"
        "with patch_fused_kernel(kill_once):\n"
        "    for step_count in range(first_step + 1, 10):\n"
        "        train_until_step(model, optimizer, step_count)\n"
        "        if step_count in (5, 6):  # the second save waits for the first one's write\n"
        "            nbdist.torch.save_checkpoint(model=model, optimizer=optimizer)"
    )
    assert sorted(path.name for path in tmp_path.glob("killed-*")) == ["killed-4", "killed-8"]
    assert cluster.pull("first_step") in ([5, 5], [6, 6])
    assert_ranks_match_oracle(cluster, 9)
