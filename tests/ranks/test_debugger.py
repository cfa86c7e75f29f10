"""Breakpoints and post-mortem debugging on real ranks, with a scripted `input`."""

import ast
import os
import signal
import threading

import pytest
from support import split_lines_by_rank

import nbdist
from nbdist.engine.postmortem import is_inspection
from nbdist.supervisor import prompts

STEPPED_CELL = """
def add_ranks(value):
    breakpoint()
    total = nbdist.allreduce(value)
    return total
result = add_ranks(10 + nbdist.rank())
result += 100
"""
ONE_RANK_CELL = "import pdb\nif nbdist.rank() == 1:\n    pdb.set_trace()\nnbdist.barrier()"
TRAINING_CELL = """
import weakref, numpy
references = []
def train(should_fail):
    assert not any(reference() is not None for reference in references)
    activations = numpy.zeros(71)
    references.append(weakref.ref(activations))
    try:
        1 / (not should_fail)
    except ZeroDivisionError as error:
        raise ValueError from error
train(nbdist.rank() == 1)
"""


@pytest.fixture
def type_commands(monkeypatch):
    """Answers each prompt with a command, or calls it. Returns the list of prompts shown."""

    def set_commands(*commands):
        shown_prompts, remaining = [], iter(commands)

        def read_line(prompt):
            shown_prompts.append(prompt)
            command = next(remaining)
            return command() if callable(command) else command

        monkeypatch.setattr("builtins.input", read_line)
        return shown_prompts

    return set_commands


@pytest.fixture
def cluster(two_rank_cluster):
    yield two_rank_cluster
    assert two_rank_cluster.run(lambda: nbdist.allreduce(1)) == [2, 2]


def wait_for_signal():
    threading.Event().wait(40)
    pytest.fail("the prompt was not interrupted")


def test_ranks_at_one_breakpoint_step_together(cluster, type_commands, monkeypatch, capsys):
    monkeypatch.setattr(prompts, "_GATHER_TIMEOUT_SECONDS", 30)
    shown_prompts = type_commands("p value", "where", "n", "n", "total += 1", "n", "n", "c")
    cluster.execute(STEPPED_CELL)
    assert shown_prompts == ["[0-1] ipdb> "] * 8
    output = capsys.readouterr().out
    lines = split_lines_by_rank(output)
    assert ("10" in lines[0], "11" in lines[1], "nbdist.engine" in output) == (True, True, False)
    assert cluster.pull("result") == [122, 122]


def test_stepping_past_the_cell_ends_the_debugger(cluster, type_commands):
    shown_prompts = type_commands("s", "s", "s")
    cluster.options(ranks=[1]).execute("breakpoint()\nfirst = 1\nsecond = 2")
    assert len(shown_prompts) == 3


def test_peer_waits_for_a_rank_at_a_breakpoint(cluster, type_commands):
    shown_prompts = type_commands("for i in range(3):", "    last = i", "", "c")
    cluster.execute(ONE_RANK_CELL)
    assert shown_prompts == ["[1] ipdb> ", "[1] ...   ", "[1] ...   ", "[1] ipdb> "]
    assert cluster.pull("last", rank=1) == 2


def test_quit_ends_the_cell(cluster, type_commands):
    type_commands("q")
    with pytest.raises(nbdist.CellError, match=r"^the debugger was quit, which ended the cell$"):
        cluster.execute(ONE_RANK_CELL)


def test_interrupt_at_the_prompt_ends_the_cell(cluster, type_commands):
    type_commands(lambda: (os.kill(os.getpid(), signal.SIGINT), wait_for_signal()))
    with pytest.raises(KeyboardInterrupt):
        cluster.execute("finished = False\nbreakpoint()\nnbdist.barrier()\nfinished = True")
    assert cluster.pull("finished") == [False, False]


def test_timeout_closes_the_prompt(cluster, type_commands):
    type_commands(wait_for_signal)
    with pytest.raises(nbdist.CellError, match="timed out"):
        cluster.options(timeout=0.7).execute("breakpoint()")


def test_interrupt_from_another_thread_closes_the_prompt(cluster, type_commands):
    type_commands(lambda: (cluster.interrupt(), wait_for_signal()))
    with pytest.raises(nbdist.CellError, match="KeyboardInterrupt"):
        cluster.options(ranks=[0]).execute("breakpoint()")


def test_breakpoint_in_background_cell_fails_with_cause(cluster):
    cluster.execute_in_background("breakpoint()")
    with pytest.raises(nbdist.CellError, match="runs in the background"):
        cluster.wait()


def test_breakpoint_on_a_thread_prompts(cluster, type_commands):
    type_commands("values.append(5)", "c")
    cluster.options(ranks=[0]).execute(
        "import threading\nvalues = []\ndef pause():\n    breakpoint()\n    values.append(6)\n"
        "thread = threading.Thread(target=pause); thread.start(); thread.join()"
    )
    assert cluster.pull("values", rank=0) == [5, 6]


def test_failure_survives_inspection_but_not_training(cluster, type_commands, capsys):
    with pytest.raises(nbdist.CellError):
        cluster.execute(TRAINING_CELL)
    cluster.execute("print(len(references), numpy.ones(2).sum())")
    type_commands("p activations.size", "q")
    cluster.debug()
    assert "[1] 71" in capsys.readouterr().out
    cluster.execute("train(False)")
    with pytest.raises(nbdist.ClusterError, match="did not fail on rank 1"):
        cluster.debug()


def test_closed_debugger_releases_its_frames(cluster, type_commands):
    type_commands("c")
    rank_view = cluster.options(ranks=[0])
    rank_view.execute(TRAINING_CELL.replace("1 / (not should_fail)", "breakpoint()"))
    rank_view.execute("assert references[0]() is None")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("loss", True),
        ("row_count = len(x); print(f'{row_count} {x.mean()}')", True),
        ("for name, p in model.named_parameters(): print(name, p.grad.norm())", True),
        ("get_ipython().run_line_magic('whos', '')", True),
        ("get_ipython().run_line_magic('time', 'train()')", False),
        ("train()", False),
        ("trainer.fit(model)", False),
        ("for x in loader: model(x).backward()", False),
        ("x = torch.empty(10**9)", False),
        ("del model", False),
        ("pass", False),
        ("import pprint", True),
    ],
)
def test_inspection_is_recognised(code, expected):
    assert is_inspection(ast.parse(code), {"fit"}) is expected
