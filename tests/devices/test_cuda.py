"""Tests that need a real GPU."""

import pytest
import torch
from support import Kernel, run_script, split_lines_by_rank

import nbdist

pytestmark = pytest.mark.gpu
CYCLES_PER_SECOND = 2_000_000_000  # roughly


@pytest.fixture(scope="module")
def cluster():
    with nbdist.Cluster(2) as cluster:
        cluster.execute("import time, torch, torch.distributed as dist; r = nbdist.rank()")
        yield cluster


def test_ranks_take_gpus_round_robin_after_kernel_used_cuda():
    torch.ones(1, device="cuda")
    with nbdist.Cluster(3) as cluster:
        devices = cluster.run(lambda: [torch.ones(1).cuda().device, nbdist.torch.device()])
        expected = [f"cuda:{rank % torch.cuda.device_count()}" for rank in range(3)]
        assert devices == [[torch.device(name)] * 2 for name in expected]
        assert [rank.device for rank in cluster.status()] == expected
        cluster.push(x=torch.arange(99_999).cuda(), y=torch.ones(1))
        cluster.execute("placement = str(x.device), str(y.device), x[-1].item()")
        assert cluster.pull("placement") == [(name, "cpu", 99_998) for name in expected]


@pytest.mark.parametrize(
    "call",
    [
        "nbdist.allreduce(x, inplace=True)",
        "nbdist.allreduce_async(x, inplace=True).wait()",
        "dist.all_reduce(x, async_op=True).wait()",
        "hvd.synchronize(hvd.allreduce_async_(x, op=hvd.Sum))",
    ],
)
def test_collective_follows_current_stream(cluster, call):
    cluster.execute(f"""
        import nbdist.horovod as hvd
        hvd.init(), nbdist.torch.init()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(2):  # the first loads kernels, which waits for the GPU
                x = torch.zeros(999, device="cuda")
                torch.cuda._sleep({CYCLES_PER_SECOND // 10})
                x += 1 + r
                {call}
                total = x.unique().tolist()
    """)
    assert cluster.pull("total") == [[3], [3]]


def test_log_does_not_synchronize_gpu(cluster):
    cluster.execute(f"""
        x = torch.zeros((), device="cuda").bfloat16()
        nbdist.log(x=x.add_(1))
        torch.cuda._sleep({CYCLES_PER_SECOND})
        for _ in range(3):
            nbdist.log(x=x.add_(1), n=r)
        nbdist.log(x=9)
        was_busy = not torch.cuda.current_stream().query()
    """)
    assert cluster.pull("was_busy") == [True, True]
    steps, values = nbdist.last_run().series("x", rank=1)
    assert (steps.tolist(), values.tolist()) == ([0, 1, 2, 3, 4], [1, 2, 3, 4, 9])


def test_kernel_gets_cpu_tensors_without_initializing_cuda(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.run_checked("%distributed start -n 2")
        reply = kernel.run_checked("""
            %%distributed --pull model@0,optimizer@0
            import torch
            model = torch.nn.Linear(4096, 4096).to(nbdist.torch.device())
            optimizer = nbdist.torch.DistributedOptimizer(torch.optim.Adam(model.parameters()))
            for step in range(300):
                optimizer.zero_grad()
                (loss := model(torch.randn(4096, 4096, device="cuda")).square().mean()).backward()
                optimizer.step()
                nbdist.log(loss=loss)
        """)
        assert "GPU memory" in "".join(reply.displays)
        assert "GPU memory" in kernel.run_checked("%distributed status").text
        kernel.run_checked("import nbdist, torch; own = nbdist.last_run().activity[1]")
        assert kernel.evaluate_expression("own.gpu > 0, own.gpu_memory > 2e8") == "True True"
        assert (
            kernel.evaluate_expression("optimizer.state[model.weight]['exp_avg'].device") == "cpu"
        )
        kernel.run_checked("%distributed restart --keep model,optimizer")
        text = kernel.run_checked("%%distributed\nmodel.weight.device.type").text
        assert split_lines_by_rank(text) == {0: ["'cuda'"], 1: ["'cuda'"]}
        assert kernel.evaluate_expression("torch.cuda.is_initialized()") == "False"


def test_lightning_trains_on_gpu_from_kernel(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.run_checked("%distributed start -n 2")
        kernel.run_checked("""
            import lightning, torch, nbdist.lightning

            class Model(lightning.LightningModule):
                def __init__(self):
                    super().__init__()
                    self.weight = torch.nn.Parameter(torch.zeros(1))

                def training_step(self, batch):
                    assert batch.is_cuda
                    self.log("loss", loss := (self.weight * batch).mean())
                    return loss

                def configure_optimizers(self):
                    return torch.optim.SGD(self.parameters(), 1)

            trainer = lightning.Trainer(
                strategy="nbdist", max_epochs=2, logger=False, enable_checkpointing=False
            )
            trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.arange(4.0)))
        """)
        assert (
            kernel.evaluate_expression("model.weight.item(), torch.cuda.is_initialized()")
            == "-6.0 False"
        )


def test_script_exits_cleanly_with_pending_points():
    result = run_script(
        f"""
        import torch, nbdist
        x = nbdist.allreduce(torch.ones((), device=nbdist.torch.device()))
        torch.cuda._sleep({CYCLES_PER_SECOND // 4})
        nbdist.log(x=x)
        """,
        2,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert nbdist.runs()[-1].latest("x") == {0: 2, 1: 2}
