"""No trial affects another or the notebook."""

import os
import random
import sys
from types import FunctionType

import numpy as np
import pytest

import nbdist
from nbdist.serialization import bindings, receiver
from nbdist.sweeps.api import Cell


def run_trials(cluster, function, space=None, **options):
    """Four trials by default, so that one of the two ranks runs several."""
    return nbdist.run_sweep(function, space or {"x": [1, 2, 3, 4]}, cluster=cluster, **options).runs


def get_results(runs):
    assert [run.traceback for run in runs] == [""] * len(runs)
    return [run.result for run in runs]


def create_cell(text):
    return Cell(text, number=7, on_finish=lambda *_: None)


def move_to_notebook(function):
    """Only a function of `__main__` finds the ranks' variables."""
    return FunctionType(function.__code__, vars(sys.modules["__main__"]))


def run_cell_trials(cluster, text, space=None):
    return run_trials(cluster, create_cell(text), space)


STATE = """
import collections, dataclasses, functools, types
import numpy as np

@dataclasses.dataclass(slots=True)
class Options:
    rate: float = 1.0

class Registry:
    count = 0

def create_counter(count=0):
    def increment_count(seen=[]):
        nonlocal count
        seen.append(count := count + 1)
        return count, len(seen)
    return increment_count

@functools.cache
def load_rows():
    return []

history, config, options = [0], {"rate": 1, "nested": {"sizes": {1}}}, Options()
settings, window = types.SimpleNamespace(rate=1), collections.deque([1, 2], 2)
tallies, increment_count = collections.Counter(a=1), create_counter()
small, long_list, scale, doomed = np.ones(3), list(range(20_000)), 1, 0

def describe_state():
    return repr([
        history, config, options, settings, window, tallies, Registry.count, small, scale,
        long_list[5], "doomed" in globals(), load_rows(),
    ])

def change_state(x):
    global scale, doomed, small
    history.append(x)
    config["rate"] = options.rate = settings.rate = scale = long_list[5] = x + 0.5
    config["nested"]["sizes"].add(x + 1)
    window.append(x), tallies.update("ab"), load_rows().append(x)
    Registry.count += 1
    small -= x
    del doomed
    return increment_count()

initial_state, initial_history = describe_state(), history
"""


def test_mutations_of_python_objects_are_undone(module_cluster):
    module_cluster.execute(STATE)

    @move_to_notebook
    def run_trial(x):
        is_pristine = describe_state() == initial_state  # noqa: F821
        return is_pristine, change_state(x), history  # noqa: F821

    expected = [(True, (1, 1), [0, x]) for x in (1, 2, 3, 4)]
    assert get_results(run_trials(module_cluster, run_trial)) == expected
    module_cluster.execute(
        "assert describe_state() == initial_state and history is initial_history"
    )


def test_assignments_are_seen_by_called_functions_and_then_undone(module_cluster):
    module_cluster.execute("factor = 1\ndef multiply_value(value): return factor * value")

    @move_to_notebook
    def run_trial(x):
        global factor
        factor = x
        return multiply_value(10)  # noqa: F821

    assert get_results(run_trials(module_cluster, run_trial)) == [10, 20, 30, 40]

    def describe_bookkeeping():
        return repr([bindings.bindings, receiver.implicit_variables, receiver.pushed_checksums])

    module_cluster.push(added=0)
    bookkeeping = module_cluster.run(describe_bookkeeping)
    cell = """
        import asyncio
        assert "Local" not in dir()
        class Local: pass
        %time added = factor
        await asyncio.sleep(0)
        multiply_value(10)
    """
    assert get_results(run_cell_trials(module_cluster, cell, {"factor": [2, 3, 4]})) == [20, 30, 40]
    assert module_cluster.run(describe_bookkeeping) == bookkeeping
    module_cluster.execute("assert (factor, added) == (1, 0) and not {'Local', 'x'} & set(dir())")


def test_values_from_the_kernel_are_fresh_in_each_trial(module_cluster):
    calls, large = [], np.zeros(50_000)  # too large for a message

    def run_trial(x, options, convert):
        calls.append(x)
        options["x"] = options.get("x", 0) + x
        large[0] += x
        return calls, options, convert(large[0])

    space = {"x": [1, 2, 3, 4], "options": [{}], "convert": [lambda value: -value]}
    expected = [([x], {"x": x}, -x) for x in space["x"]]
    assert get_results(run_trials(module_cluster, run_trial, space)) == expected


def test_changes_that_cannot_be_undone_name_the_variable(module_cluster):
    module_cluster.execute(
        "import numpy as np\ntable = np.ones(1_000_000)\nrows = table[:500_000]\n"
        "address, stream = table.ctypes.data, (n for n in range(9))"
    )
    cell = """
        if action == "write": table -= 1
        if action == "advance": next(stream)
        table.ctypes.data == address and rows.sum() == 500_000
    """
    runs = run_cell_trials(module_cluster, cell, {"action": ["read", "write", "advance", "pass"]})
    assert [run.status for run in runs] == ["finished", "failed", "failed", "finished"]
    assert runs[0].result
    assert runs[3].result
    assert "'table'" in runs[1].traceback
    assert "x.copy()" in runs[1].traceback
    assert "iterator in 'stream'" in runs[2].traceback
    module_cluster.execute("assert table.all()\ntable[0] = rows[1] = 2")


def test_process_state_is_restored_and_random_numbers_follow_the_seed(module_cluster):
    def describe_process():
        return os.getcwd(), os.environ.get("TRIAL_VALUE"), np.geterr(), np.get_printoptions()

    def run_trial(x):
        state = describe_process()
        os.chdir("/")
        os.environ["TRIAL_VALUE"] = "1"
        np.seterr(all="raise")
        np.set_printoptions(precision=1)
        return state, random.random(), np.random.rand()

    def get_generator_states():
        return random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]

    initial_states = module_cluster.run(get_generator_states)
    [initial_process, _] = module_cluster.run(describe_process)
    results = get_results(run_trials(module_cluster, run_trial))
    assert [state for state, *_ in results] == [initial_process] * 4
    assert len({tuple(numbers) for _, *numbers in results}) == 4
    assert get_results(run_trials(module_cluster, run_trial, ranks_per_trial=2)) == results
    assert module_cluster.run(get_generator_states) == initial_states


def test_own_generators_follow_the_trial_and_stay_equal_across_ranks(module_cluster):
    module_cluster.execute("""
        import copy, random, numpy as np
        equal = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
        distinct = np.random.default_rng(nbdist.rank())
        def draw_numbers(generators): return [generator.random() for generator in generators]
        expected_numbers = draw_numbers(copy.deepcopy([*equal, distinct]))
    """)
    cell = create_cell("x\nnbdist.allgather_object(draw_numbers([*equal, distinct]))")
    alone = get_results(run_trials(module_cluster, cell))
    paired = get_results(run_trials(module_cluster, cell, ranks_per_trial=2))
    assert alone == [[first] for first, _ in paired]
    assert np.unique(alone).size == 16
    assert all(first[:3] == second[:3] and first[3] != second[3] for first, second in paired)
    module_cluster.execute("assert draw_numbers([*equal, distinct]) == expected_numbers")


TORCH_STATE = """
import copy, numpy as np, pandas as pd, torch
from torch import nn
from nbdist.torch import DistributedOptimizer

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LazyLinear(1))
optimizer = torch.optim.Adam(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
teacher = nn.Linear(4, 1).requires_grad_(False)
data, array = torch.randn(8, 4), np.ones(500_000)
borrowed, exported = torch.from_numpy(np.ones(500_000)), torch.ones(500_000).numpy()
owned, frame = torch.ones(500_000), pd.DataFrame({"a": [1.0, 2.0]})
loader = torch.utils.data.DataLoader(data, 4, shuffle=True, generator=torch.Generator())
sparse, shared = torch.eye(2).to_sparse(), torch.ones(2).share_memory_()
address, generator_state = owned.data_ptr(), loader.generator.get_state()

def describe_state():
    sums = [float(values.sum()) for values in (data, array, borrowed, exported, owned, frame.a)]
    return repr([
        sparse, shared, sums, model, [x.state_dict() for x in (model, optimizer, scheduler)],
        [p.grad for p in model.parameters()], model.training, list(frame), teacher.weight.dtype,
        torch.get_default_dtype(), torch.is_grad_enabled(),
    ])

initial_state = describe_state()
"""
TORCH_TRIAL = """
assert describe_state() == initial_state
torch.manual_seed(0), loader.generator.manual_seed(0)
for batch in loader:
    loss = (model(batch) - teacher(batch)).square().mean()
    loss.backward(), optimizer.step(), scheduler.step()
data.numpy()[0] = owned.data[7] = exported[7] = frame.loc[0, "a"] = frame["b"] = x
borrowed[7] = shared[0] = x
sparse += torch.ones(2, 2).to_sparse()
torch.from_numpy(array).sub_(x)
model.eval(), teacher.double()
torch.set_default_dtype(torch.float64), torch.set_grad_enabled(False)
loss.item()
"""


@pytest.mark.slow
def test_torch_and_pandas_objects_are_restored(module_cluster):
    def draw_number(x):
        import torch

        return torch.rand(1).item(), random.random(), np.random.rand()

    first_numbers = get_results(run_trials(module_cluster, draw_number))  # which imports torch
    assert get_results(run_trials(module_cluster, draw_number)) == first_numbers
    module_cluster.execute(TORCH_STATE)
    assert len(set(get_results(run_cell_trials(module_cluster, TORCH_TRIAL)))) == 1
    module_cluster.execute(
        "assert (describe_state(), owned.data_ptr()) == (initial_state, address)"
    )
    module_cluster.execute("assert loader.generator.get_state().equal(generator_state)")


@pytest.mark.slow
def test_notebook_replicas_raise_in_a_trial_and_still_train_afterwards(module_cluster):
    module_cluster.execute("""
        import torch
        from nbdist.torch import DistributedOptimizer

        def wrap_optimizer(model):
            return DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1), model)

        def train_step(model, optimizer):
            before = sum(p.sum().item() for p in model.parameters())
            optimizer.zero_grad()
            model(torch.full([1], nbdist.rank() + 1.0)).backward()
            optimizer.step()
            return round(before - sum(p.sum().item() for p in model.parameters()), 3)

        wrapped, plain, inner = (torch.nn.Linear(1, 1, bias=False) for _ in range(3))
        shared_optimizer = wrap_optimizer(wrapped)
        ddp = torch.nn.parallel.DistributedDataParallel(inner)
    """)
    cell = """
        {
            "new": lambda: [train_step(m, wrap_optimizer(m)) for m in (wrapped, plain)],
            "old": lambda: train_step(wrapped, shared_optimizer),
            "ddp": lambda: ddp(torch.ones(1)),
        }[case.rstrip("2")]()
    """
    space, cell = {"case": ["new", "old", "ddp", "new2"]}, create_cell(cell)
    runs = run_trials(module_cluster, cell, space, ranks_per_trial=2)
    assert get_results([runs[0], runs[3]]) == [[1.5, 1.5]] * 2
    assert "DistributedOptimizer in 'shared_optimizer'" in runs[1].traceback
    assert "DistributedDataParallel in 'ddp'" in runs[2].traceback
    module_cluster.execute("""
        assert train_step(wrapped, shared_optimizer) == 1.5
        assert train_step(ddp, torch.optim.SGD(ddp.parameters(), lr=1)) == 1.5
        assert train_step(plain, torch.optim.SGD(plain.parameters(), lr=1)) == nbdist.rank() + 1
    """)
