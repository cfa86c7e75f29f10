"""An interrupt ends all ranks at the same point of the program, or says that it did not."""

import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import assert_healthy, create_layout_fixture, wait_until

import nbdist

layout = create_layout_fixture()

MAY_DIFFER = "may differ"
TRAINING_SETUP = """
import torch
model = torch.nn.Sequential(*[torch.nn.Linear(WIDTH, WIDTH) for _ in range(3)])
"""
TRAINING_STEP = """
optimizer.zero_grad()
loss = model(torch.ones(2, WIDTH)).square().mean()
counts[0] += 1
loss.backward()
counts[1] += 1
optimizer.step()
"""
CREATE_SGD = "torch.optim.SGD(model.parameters(), lr=0.001)"
WRAP_OPTIMIZER = f"optimizer = nbdist.torch.DistributedOptimizer({CREATE_SGD}, model)"
HOROVOD_SETUP = "import torch, nbdist.horovod as hvd\nhvd.init()"


def interrupt_when_ready(cluster, code, directory, interrupt_count=1):
    """Runs `code`, interrupts it once each rank has called `mark_ready`, and returns the error."""
    for path in directory.glob("ready-*"):
        path.unlink()
    cluster.execute(
        "import pathlib, time\n"
        f"def mark_ready(): pathlib.Path({str(directory)!r}, f'ready-{{nbdist.rank()}}').touch()"
    )

    def send_interrupts():
        try:
            wait_until(lambda: len(list(directory.glob("ready-*"))) == cluster.size, timeout=50)
        finally:
            for _ in range(interrupt_count):
                cluster.interrupt()

    with ThreadPoolExecutor() as executor:
        sent = executor.submit(send_interrupts)
        with pytest.raises(nbdist.CellError) as caught:
            cluster.execute(textwrap.dedent(code))
        sent.result()
    assert {failure.name for failure in caught.value.failures.values()} == {"KeyboardInterrupt"}
    return caught.value


def assert_stops_keep_counts_equal(cluster, body, directory, stop_count):
    loop = f"""
counts = [0] * 3
while True:
{textwrap.indent(body, "    ")}
    counts[2] += 1
    if counts[2] == 3: mark_ready()
"""
    for _ in range(stop_count):
        error = interrupt_when_ready(cluster, loop, directory)
        assert MAY_DIFFER not in str(error)
        counts = cluster.pull("counts")
        assert counts == [counts[0]] * cluster.size


@pytest.mark.parametrize(
    ("body", "stop_count"),
    [
        ("nbdist.allreduce(x)\ncounts[0] += 1\nnbdist.broadcast(x)", 8),
        ("nbdist.allgather_object(1)\ncounts[0] += 1\nnbdist.barrier()", 4),
        ("if pair.rank >= 0: nbdist.barrier(group=pair)\ncounts[0] += 1\nnbdist.barrier()", 8),
        ("handle = nbdist.allreduce_async(x)\ncounts[0] += 1\nhandle.wait()", 2),
    ],
    ids=["blocking", "objects", "subgroup", "asynchronous"],
)
def test_stop_keeps_counts_equal(three_rank_cluster, tmp_path, body, stop_count):
    three_rank_cluster.execute("import numpy\nx, pair = numpy.ones(3), nbdist.new_group([0, 1])")
    assert_stops_keep_counts_equal(three_rank_cluster, body, tmp_path, stop_count)
    assert_healthy(three_rank_cluster)


@pytest.mark.slow
def test_stop_keeps_counts_equal_in_mesh_of_subgroups(get_shared_cluster, layout, tmp_path):
    cluster = get_shared_cluster(layout(4))
    cluster.execute(
        "row = nbdist.new_group([nbdist.rank() & 2, nbdist.rank() | 1])\n"
        "column = nbdist.new_group([nbdist.rank() & 1, nbdist.rank() | 2])"
    )
    body = (
        "for _ in range(9): nbdist.barrier(group=row); counts[0] += 1\nnbdist.barrier(group=column)"
    )
    assert_stops_keep_counts_equal(cluster, body, tmp_path, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "setup"),
    [
        (8, WRAP_OPTIMIZER),
        (1024, WRAP_OPTIMIZER.replace("model)", "model, compression='bf16')")),
        (8, f"{HOROVOD_SETUP}\noptimizer = hvd.DistributedOptimizer({CREATE_SGD})"),
        (
            8,
            "nbdist.torch.init()\nmodel = torch.nn.parallel.DistributedDataParallel(model)\n"
            f"optimizer = {CREATE_SGD}",
        ),
    ],
    ids=["optimizer", "overlapped-buckets", "horovod", "ddp"],
)
def test_stop_keeps_training_counts_equal(two_rank_cluster, tmp_path, width, setup):
    two_rank_cluster.execute(f"WIDTH = {width}{TRAINING_SETUP}{setup}")
    assert_stops_keep_counts_equal(two_rank_cluster, TRAINING_STEP, tmp_path, 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        "hvd.allreduce(x)\ncounts[0] += 1\nhvd.allgather(x)",
        "handle = hvd.allreduce_async(x)\ncounts[0] += 1\nhvd.synchronize(handle)",
    ],
    ids=["blocking", "asynchronous"],
)
def test_stop_keeps_horovod_counts_equal(two_rank_cluster, tmp_path, body):
    two_rank_cluster.execute(f"{HOROVOD_SETUP}\nx = torch.ones(3)")
    assert_stops_keep_counts_equal(two_rank_cluster, body, tmp_path, 3)


@pytest.mark.slow
def test_stop_keeps_fsdp_counts_equal(two_rank_cluster, tmp_path):
    for _ in range(3):
        two_rank_cluster.execute(
            f"WIDTH = 8{TRAINING_SETUP}nbdist.torch.init()\n"
            "from torch.distributed.fsdp import fully_shard\n"
            "for module in [*model, model]: fully_shard(module)\n"
            f"optimizer = {CREATE_SGD}"
        )
        assert_stops_keep_counts_equal(two_rank_cluster, TRAINING_STEP, tmp_path, 1)


@pytest.mark.slow
def test_stop_keeps_lightning_counts_equal(two_rank_cluster, tmp_path):
    code = """
        import lightning, torch, nbdist.lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight, self.step_count = torch.nn.Parameter(torch.ones(1)), 0
            def training_step(self, batch):
                self.step_count += 1
                if self.step_count == 3: mark_ready()
                return self.weight.sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        model = Model()
        trainer = lightning.Trainer(strategy="nbdist", max_epochs=-1, barebones=True)
        try:
            trainer.fit(model, torch.utils.data.DataLoader(range(100)))
        except nbdist.lightning.Interrupted:
            counts = model.step_count, trainer.global_step
            raise KeyboardInterrupt
    """
    for _ in range(3):
        assert MAY_DIFFER not in str(interrupt_when_ready(two_rank_cluster, code, tmp_path))
        first_counts, second_counts = two_rank_cluster.pull("counts")
        assert first_counts == second_counts


def test_rank_without_stop_point_is_interrupted_with_warning(two_rank_cluster, tmp_path):
    code = "mark_ready()\nwhile nbdist.rank(): pass\nnbdist.barrier()"
    assert MAY_DIFFER in str(interrupt_when_ready(two_rank_cluster, code, tmp_path))


def test_second_interrupt_does_not_wait_for_stop_point(two_rank_cluster, tmp_path):
    code = """
        from unittest import mock
        from nbdist.engine import stop_coordinator
        with mock.patch.object(stop_coordinator, "STOP_TIMEOUT_SECONDS", 1000):
            mark_ready()
            while True: time.sleep(0.01)
    """
    assert MAY_DIFFER in str(interrupt_when_ready(two_rank_cluster, code, tmp_path, 2))


def test_exception_handler_is_not_interrupted_by_stop_timeout(two_rank_cluster, tmp_path):
    code = """
        import threading
        is_saved = False
        try:
            mark_ready()
            while True: nbdist.barrier()
        except KeyboardInterrupt:
            for thread in threading.enumerate():
                if thread.name == "nbdist stop": thread.join(3)
            is_saved = True
            raise
    """
    interrupt_when_ready(two_rank_cluster, code, tmp_path)
    assert two_rank_cluster.pull("is_saved") == [True, True]


def test_stop_during_join_keeps_the_schedule(two_rank_cluster, tmp_path):
    code = """
        import torch
        from nbdist.collectives import stop_points
        from nbdist.torch.recovery import schedules
        from unittest import mock

        def broadcast_after_stop_request(*args, **kwargs):
            mark_ready()
            while stop_points.policy.requested_job_id == previous_job_id:
                time.sleep(0.01)
            return nbdist.broadcast_object(*args, **kwargs)

        previous_job_id = stop_points.policy.requested_job_id
        weight = torch.nn.Parameter(torch.zeros(()))
        optimizer = nbdist.torch.DistributedOptimizer(torch.optim.SGD([weight]))
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for _ in range(1 + 2 * nbdist.rank()):
            weight.backward(); optimizer.step(); scheduler.step()
        with mock.patch.object(schedules, "broadcast_object", broadcast_after_stop_request):
            nbdist.join()
        while True:
            nbdist.barrier()
    """
    interrupt_when_ready(two_rank_cluster, code, tmp_path)
    two_rank_cluster.execute("epoch = scheduler.last_epoch; del weight, optimizer, scheduler")
    assert two_rank_cluster.pull("epoch") == [3, 3]
