"""A checkpoint is whole or absent, and a load that fails changes nothing."""

import os
import resource
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import get_failures, run_script
from torch import nn

import nbdist
from nbdist.torch import ShardedSampler, load_checkpoint, save_checkpoint
from nbdist.torch.checkpoints import chunks, files


def list_checkpoints(run):
    return sorted(os.listdir(f".nbdist/runs/{run.id}/checkpoints"))


class Counter:
    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_bad_arguments_load_nothing():
    class RejectingCounter(Counter):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            if self.count == 2:
                raise ValueError("rejected")

    run, saved = nbdist.start_run(), nn.Linear(2, 3)
    assert load_checkpoint(model=saved) is None
    optimizer = torch.optim.Adam(saved.parameters())
    values = {"step": 3, "nested": {"a.b": torch.ones(2), "a": {"b": torch.zeros(0)}}}
    save_checkpoint(model=saved, optimizer=optimizer, a=Counter(1), b=Counter(2), **values)
    model, counter = nn.Linear(2, 3), Counter(0)
    weight = model.weight.clone()
    for arguments, message in [
        ({"optimiser": optimizer}, r"no 'optimiser'\. It has: .*optimizer"),
        ({"step": 0}, "step= must have a load_state_dict"),
        ({"step": Counter(0)}, "saved kind is 'plain value'"),
        ({"optimizer": torch.optim.SGD(model.parameters())}, "SGD here, and Adam there"),
        ({"optimizer": torch.optim.Adam([model.weight])}, "parameter 1 of group 0 is absent"),
        ({"model": nn.Linear(2, 4)}, r"'weight' is shape \(4, 2\) here, and shape \(3, 2\)"),
        ({"b": RejectingCounter(0)}, "rejected"),
        ({"run": "yesterday"}, "no run with the id 'yesterday'"),
        ({"run": model}, "run must be a Run or its id"),
    ]:
        with pytest.raises((nbdist.NbdistError, TypeError, ValueError), match=message):
            load_checkpoint(**{"model": model, "a": counter} | arguments)
        assert model.weight.equal(weight)
        assert counter.count == 0
    with pytest.raises(TypeError, match="lock= cannot be saved"):
        save_checkpoint(lock=threading.Lock())

    loaded = load_checkpoint(f" {run.id}\n", model=torch.compile(model), a=counter)
    torch.testing.assert_close(loaded, values)
    assert model.weight.equal(saved.weight)
    assert counter.count == 1
    next(Path().glob(".nbdist/runs/*/checkpoints/1/*.distcp")).write_bytes(b"")
    with pytest.raises(nbdist.NbdistError, match="cannot be read"):
        load_checkpoint()


def test_position_is_restored_only_for_a_resumed_run():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    run, indices = nbdist.start_run(), iter(sampler := ShardedSampler(range(4)))
    next(indices)
    save_checkpoint(optimizer=optimizer, sampler=sampler)
    load_checkpoint()
    assert list(sampler) == [0, 1, 2, 3]
    load_checkpoint(optimizer=optimizer, sampler=sampler)
    assert [list(sampler), list(sampler)] == [[1, 2, 3], [0, 1, 2, 3]]
    load_checkpoint(optimizer=optimizer)
    sampler.set_epoch(1)
    assert list(sampler) == [0, 1, 2, 3]
    nbdist.start_run()
    load_checkpoint(run, optimizer=optimizer)
    assert load_checkpoint(optimizer=optimizer) is None
    assert list(sampler) == [0, 1, 2, 3]


def test_newest_are_kept_privately_with_the_run(two_rank_cluster, tmp_path, monkeypatch):
    def save_steps(steps):
        directory = os.getcwd()
        os.chdir("/")
        try:
            for step in steps:
                save_checkpoint(step=step, rank=nbdist.rank())
            return load_checkpoint()
        finally:
            os.chdir(directory)

    run = nbdist.start_run()
    two_rank_cluster.run(save_steps, range(2))
    (tmp_path / "other").mkdir()
    monkeypatch.chdir("other")
    values = two_rank_cluster.run(save_steps, range(2, 5))
    assert values == [{"step": 4, "rank": 0}, {"step": 4, "rank": 1}]
    assert load_checkpoint() == {"step": 4}
    monkeypatch.chdir(tmp_path)
    assert list_checkpoints(run) == ["3", "4", "5"]
    assert not [path for path in Path(".nbdist").rglob("*") if path.stat().st_mode & 0o077]


def test_failed_write_is_reported_and_costs_no_checkpoint(two_rank_cluster):
    def save_beyond_limit():
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(
            resource.RLIMIT_FSIZE, (10**6 if nbdist.rank() else limits[0], limits[1])
        )
        try:
            save_checkpoint(step=3, data=torch.zeros(10**6))
            cause = "File too large" if nbdist.rank() else "File too large|was removed"
            with pytest.raises(nbdist.NbdistError, match=f"not be written .*({cause})"):
                save_checkpoint(step=4)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    def fail_last_write():
        with mock.patch.object(files, "write_chunks", side_effect=OSError("No space left")):
            save_checkpoint(step=5)
            for thread in threading.enumerate():
                if thread.name == "nbdist checkpoint":
                    thread.join()

    run = nbdist.start_run()
    two_rank_cluster.run(lambda: [save_checkpoint(step=step) for step in range(3)])
    two_rank_cluster.run(save_beyond_limit)
    assert "No space left" in get_failures(two_rank_cluster, fail_last_write)[0].traceback
    assert load_checkpoint() == {"step": 2}
    two_rank_cluster.run(lambda: save_checkpoint(step=6))
    assert list_checkpoints(run) == ["2", "3", "4"]


def test_ranks_must_agree_and_share_the_store(two_rank_cluster):
    def save_wrongly():
        with pytest.raises(nbdist.MismatchError, match="different names"):
            save_checkpoint(**{f"step{nbdist.rank()}": 0})
        with (
            mock.patch.object(Path, "is_dir", return_value=nbdist.rank() == 0),
            pytest.raises(nbdist.NbdistError, match=r"does not share .* Set NBDIST_HOME"),
        ):
            save_checkpoint(step=0)
        assert load_checkpoint() is None

    two_rank_cluster.run(save_wrongly)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_failed_job_finishes_its_write(two_rank_cluster, error):
    def save_and_fail():
        save_checkpoint(data=torch.ones(10**7))
        raise error

    with pytest.raises((nbdist.CellError, KeyboardInterrupt)):
        two_rank_cluster.run(save_and_fail)
    assert list_checkpoints(nbdist.last_run()) == ["1"]


@pytest.mark.slow
def test_killed_rank_leaves_the_previous_checkpoint(private_cluster):
    def die_in_write():
        save_checkpoint(step=1)
        load_checkpoint()
        if nbdist.rank() == 1:
            files.directories.count_finished_ranks = lambda _: signal.raise_signal(signal.SIGKILL)
        save_checkpoint(step=2)

    get_failures(private_cluster, die_in_write)
    assert load_checkpoint(nbdist.last_run()) == {"step": 1}


@pytest.mark.slow
def test_script_finishes_its_write_or_fails():
    source = """
        import os, resource, torch, nbdist
        nbdist.torch.save_checkpoint(step=1)
        os.chdir("/")
        assert nbdist.torch.load_checkpoint() == {"step": 1}
        if "LIMIT" in os.environ:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        nbdist.torch.save_checkpoint(step=2, data=torch.ones(10**7))
    """
    result = run_script(source, ranks=2)
    assert result.returncode == 0, result.stderr
    assert load_checkpoint(nbdist.runs()[-1])["step"] == 2
    result = run_script(source, LIMIT="1")
    assert result.returncode == 1
    assert "File too large" in result.stderr
    assert load_checkpoint(nbdist.runs()[-1]) == {"step": 1}


@pytest.mark.slow
def test_kernel_loads_without_mpi(private_kernel):
    private_kernel.run_checked("%distributed start -n 2\nnbdist.start_run()")
    private_kernel.run_checked("""
        %%distributed
        import torch
        nbdist.torch.save_checkpoint(x=torch.ones(1))
    """)
    assert private_kernel.evaluate_expression("nbdist.torch.load_checkpoint()['x'].item()") == "1.0"
    private_kernel.run_checked("import sys; assert 'mpi4py.MPI' not in sys.modules")


def test_sparse_edit_of_one_replica_is_saved(two_rank_cluster):
    def save_and_load():
        model = nn.Linear(8, 8)
        optimizer = nbdist.torch.DistributedOptimizer(torch.optim.Adam(model.parameters()), model)
        model(torch.ones(8)).sum().backward()
        optimizer.step()
        tensors = [model.weight.data, optimizer.state[model.weight]["exp_avg"]]
        for tensor in tensors:
            tensor[1, 2] = nbdist.rank()
        save_checkpoint(model=model, optimizer=optimizer)
        load_checkpoint(model=model, optimizer=optimizer)
        return model.weight[1, 2].item(), optimizer.state[model.weight]["exp_avg"][1, 2].item()

    assert two_rank_cluster.run(save_and_load) == [(0, 0), (1, 1)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex128])
def test_row_sums_for_a_gpu_detect_a_small_edit(dtype):
    tensor = torch.full([3, 2, 5], 1e9, dtype=dtype)
    edited = tensor.clone()
    tensor[1, 1, 1], edited[1, 1, 1] = 0, 1e-9
    is_equal = chunks._sum_row_bits(tensor) == chunks._sum_row_bits(edited)
    assert is_equal.tolist() == [True, False, True]
