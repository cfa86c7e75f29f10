"""Horovod's edge cases: repeated names, missing tensors, and values beyond float16."""

import inspect

import pytest
import torch

import nbdist.horovod as hvd


def test_name_is_refused_even_if_its_call_has_completed(two_rank_cluster):
    def run_on_rank():
        hvd.init()
        handle = hvd.allreduce_async(torch.ones(1), name="x")
        assert handle.done(timeout=30)  # not Horovod's `poll`, so the name stays reserved
        for function in (hvd.allreduce_async, hvd.allreduce):
            with pytest.raises(ValueError, match="already pending"):
                function(torch.ones(1), name="x")
        assert hvd.poll(handle)
        return hvd.allreduce(torch.ones(1), name="x").item()

    assert two_rank_cluster.run(run_on_rank) == [1, 1]


def test_name_is_accepted_after_a_wait_even_if_its_call_is_pending(two_rank_cluster):
    def run_on_rank():
        hvd.init()
        handles = []
        for turn in range(2):  # rank 0 submits both calls before rank 1 submits any
            for value in (1.0, 10.0):
                if hvd.rank() == turn:
                    handles.append(hvd.allreduce_async(torch.tensor(value), name="x", op=hvd.Sum))
                hvd.barrier()
        return [hvd.synchronize(handle).item() for handle in handles]

    assert two_rank_cluster.run(run_on_rank) == [[2, 20], [2, 20]]


def test_every_call_names_a_missing_tensor(two_rank_cluster):
    def run_on_rank():
        hvd.init()
        options = {"root_rank": 0, "name": "x", "op": hvd.Sum, "compression": hvd.Compression.fp16}
        checked_count = 0
        for _, function in inspect.getmembers(hvd, inspect.isfunction):
            parameters = inspect.signature(function).parameters
            if parameters.keys() & {"tensor", "tensors"}:
                argument = None if "tensor" in parameters else [torch.ones(2), None]
                with pytest.raises(TypeError, match="expected a tensor, got None"):
                    function(argument, **{k: v for k, v in options.items() if k in parameters})
                checked_count += 1
        return checked_count

    assert two_rank_cluster.run(run_on_rank) == [23, 23]


@pytest.mark.parametrize("large_value", [6e4, 2e5], ids=["sum", "input"])
def test_fp16_compression_does_not_overflow(two_rank_cluster, large_value):
    def run_on_rank():
        hvd.init()
        x = torch.tensor([large_value, 1])
        options = {"op": hvd.Sum, "compression": hvd.Compression.fp16}
        return hvd.allreduce(x, **options).tolist(), hvd.reducescatter(x, **options).item()

    total = [2 * large_value, 2]
    assert two_rank_cluster.run(run_on_rank) == [(total, total[0]), (total, total[1])]
