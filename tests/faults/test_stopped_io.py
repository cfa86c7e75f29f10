"""An interrupt leaves no incomplete checkpoint, and no unusable data loader."""

import os
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader

import nbdist

pytestmark = pytest.mark.slow


@contextmanager
def expect_interrupt():
    """On a rank, makes a plain SIGINT raise, and checks that the block does."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def create_transformers_trainer(output_directory):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8, n_positions=4)
    arguments = transformers.TrainingArguments(
        output_directory, max_steps=3, save_steps=1, use_cpu=True, disable_tqdm=True
    )
    samples = [{"input_ids": [1, 2], "labels": [1, 2]}] * 64
    model = transformers.GPT2LMHeadModel(config)
    return transformers.Trainer(model, arguments, train_dataset=samples)


@pytest.mark.one_host
def test_interrupted_distributed_checkpoint_is_complete(two_rank_cluster, tmp_path):
    def run_on_rank():
        class InterruptingPlanner(dcp.DefaultSavePlanner):
            def resolve_data(self, item):
                os.kill(os.getpid(), signal.SIGINT)
                return super().resolve_data(item)

        nbdist.torch.init()
        dcp.save({name: torch.zeros(2) for name in "abcd"}, checkpoint_id=tmp_path)
        state = {name: torch.ones(2) for name in "abcd"}
        with expect_interrupt():
            dcp.save(state, checkpoint_id=tmp_path, planner=InterruptingPlanner())

    two_rank_cluster.run(run_on_rank)
    loaded = {name: torch.zeros(2) for name in "abcd"}
    dcp.load(loaded, checkpoint_id=tmp_path, no_dist=True)
    assert [tensor.tolist() for tensor in loaded.values()] == [[1, 1]] * 4


@pytest.mark.one_host
def test_transformers_checkpoint_is_complete_or_absent(private_cluster, tmp_path):
    def interrupt_save():
        trainer = create_transformers_trainer(tmp_path / "interrupted")
        trainer._save_scaler = lambda _: signal.raise_signal(signal.SIGINT)
        with expect_interrupt():
            trainer.train()

    def fail_save():
        trainer = create_transformers_trainer(tmp_path / "failed")
        trainer._save_scaler = lambda _: 1 / (trainer.state.global_step - 2)
        with pytest.raises(ZeroDivisionError):
            trainer.train()

    private_cluster.run(lambda: nbdist.torch.init())
    private_cluster.run(interrupt_save)
    private_cluster.run(fail_save)
    for name in "interrupted", "failed":
        [checkpoint] = Path(tmp_path, name).glob("checkpoint-*")
        assert checkpoint.name == "checkpoint-1"
        assert (checkpoint / "trainer_state.json").exists()


def read_partially(iterator):
    def read_and_raise(**_):
        os.read(iterator._data_queue._reader.fileno(), 5)
        raise KeyboardInterrupt

    iterator._data_queue.get = read_and_raise
    with pytest.raises(KeyboardInterrupt):
        next(iterator)


def signal_worker(iterator):
    [worker] = iterator._workers
    os.kill(worker.pid, signal.SIGINT)
    worker.join()


@pytest.mark.parametrize("inject_fault", [read_partially, signal_worker, next])
def test_persistent_workers_are_replaced_only_if_unusable(two_rank_cluster, inject_fault):
    def run_on_rank():
        loader = DataLoader(
            range(8),
            num_workers=1,
            persistent_workers=True,
            multiprocessing_context="fork",
            worker_init_fn=lambda _: signal.signal(signal.SIGINT, signal.default_int_handler),
        )
        iterator = iter(loader)
        next(iterator)
        inject_fault(iterator)
        return [int(batch) for batch in loader], iter(loader) is iterator

    assert two_rank_cluster.run(run_on_rank) == [(list(range(8)), inject_fault is next)] * 2
