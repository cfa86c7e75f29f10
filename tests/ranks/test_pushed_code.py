"""The globals and class attributes that pushed, pulled and called code sees."""

import contextlib
import sys
import textwrap
from types import ModuleType

import pytest
from code_definitions import DEFINITIONS
from support import run_script

import nbdist


class Notebook:
    """A client whose `__main__` is a new module, and ranks that start without variables."""

    def __init__(self, cluster, namespace):
        self.cluster, self.namespace = cluster, namespace

    def execute_in_kernel(self, code):
        exec(textwrap.dedent(code), self.namespace)

    def push_variables(self, *names):
        self.cluster.push(**{name: self.namespace[name] for name in names})

    def evaluate_on_ranks(self, expression):
        self.cluster.execute(f"_result = {expression}")
        first, second = self.cluster.pull("_result")
        assert first == second
        return first


@pytest.fixture
def notebook(two_rank_cluster, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", main_module := ModuleType("__main__"))
    two_rank_cluster.execute("""
        _saved = {name: globals().pop(name) for name in list(globals())
                  if name[0] != "_" and name not in get_ipython().user_ns_hidden}
    """)
    yield Notebook(two_rank_cluster, vars(main_module))
    two_rank_cluster.execute("globals().update(_saved); del _saved")


def test_pushed_function_reads_and_assigns_rank_variables(notebook):
    notebook.cluster.execute("lr = 0.5")
    notebook.execute_in_kernel("""
        lr, label, step = 0.1, "kernel", 0
        def advance():
            global step
            step += 1
            class Nested: text = label
            return lr, Nested.text, later
    """)
    notebook.push_variables("advance")
    notebook.cluster.execute("later = 7")
    assert notebook.evaluate_on_ranks("advance(), step") == ((0.5, "kernel", 7), 1)


def test_second_push_refreshes_code_and_immutable_values_and_names_the_rest(notebook, capsys):
    source = """
        import math
        lr, epochs, history, nested, shape = {0}, {0}, [{0}], ([{0}],), ({0}, "a")
        def helper(): return math.floor({0})
        def report(): return lr, epochs, history, nested, shape, helper()
    """
    notebook.execute_in_kernel(source.format(1))
    notebook.push_variables("report")
    assert "own" not in capsys.readouterr().out
    notebook.cluster.execute("epochs = 50")
    notebook.execute_in_kernel(source.format(2))
    notebook.push_variables("report")
    assert "own epochs, history, nested." in capsys.readouterr().out
    assert notebook.evaluate_on_ranks("report()") == (2, 50, [1], ([1],), (2, "a"), 2)
    notebook.cluster.push(lr=9)
    notebook.push_variables("report", "history")
    assert "own epochs, lr, nested." in capsys.readouterr().out
    assert notebook.evaluate_on_ranks("lr, history") == (9, [2])


def test_assigning_an_identical_value_counts_as_rebinding(notebook):
    notebook.execute_in_kernel("device, size = 'cpu', 1\ndef report(): return device, size")
    notebook.push_variables("report")
    notebook.cluster.execute("device, copied = 'cpu', size")
    notebook.execute_in_kernel("device, size = 'cuda', 2")
    notebook.push_variables("report")
    assert notebook.evaluate_on_ranks("report()") == ("cpu", 2)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("if nbdist.rank() == 0: limit = 5", [5, 9]),
        ("for limit in [5] * nbdist.rank(): pass", [9, 5]),
        ("limit = 5; 1 / 0", [5, 5]),
        ("1 / 0; limit = 5", [9, 9]),
        ("(limit := 5)", [5, 5]),
        ("from errno import EIO as limit", [5, 5]),
        ("limit: int\n[0 for limit in [5]]\ndef assign_local(): limit = 5", [9, 9]),
    ],
)
def test_only_executed_assignments_count_as_rebinding(notebook, cell, expected):
    notebook.execute_in_kernel("limit = 5\ndef get_limit(): return limit")
    notebook.push_variables("get_limit")
    with contextlib.suppress(nbdist.CellError):
        notebook.cluster.execute(f"import nbdist\n{cell}")
    notebook.execute_in_kernel("limit = 9")
    notebook.push_variables("get_limit")
    assert notebook.cluster.pull("limit") == expected


def test_instance_of_redefined_class_refreshes_or_names_the_old_class(notebook, capsys):
    source = """
        import enum
        class Mode(enum.Enum): TRAIN = 1
        class Options: pass
        mode, options = Mode.TRAIN, Options()
        def is_training(value): return value is Mode.TRAIN
    """
    notebook.execute_in_kernel(source)
    notebook.push_variables("is_training", "Options")
    notebook.execute_in_kernel(source)
    notebook.push_variables("mode", "options")
    assert "own Options." in capsys.readouterr().out
    assert notebook.evaluate_on_ranks("is_training(mode)")


def test_pushing_a_class_removes_attributes_that_the_kernel_deleted(notebook):
    notebook.execute_in_kernel("class Options: deleted = rebound = 1")
    notebook.push_variables("Options")
    notebook.cluster.execute("Options.rebound = Options.added = 2")
    notebook.execute_in_kernel("del Options.deleted, Options.rebound")
    notebook.push_variables("Options")
    expression = "[getattr(Options, name, None) for name in ('deleted', 'rebound', 'added')]"
    assert notebook.evaluate_on_ranks(expression) == [None, 2, 2]


@pytest.mark.parametrize("second_push", ["optimizer", "train"])
def test_optimizer_that_arrives_without_its_model_raises(notebook, second_push):
    notebook.execute_in_kernel("""
        import torch
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        def train(): model(torch.ones(1)).backward(); optimizer.step()
    """)
    notebook.push_variables("model")
    notebook.push_variables(second_push)
    notebook.push_variables("train")
    with pytest.raises(nbdist.CellError, match="optimizer was pushed or kept without its model"):
        notebook.cluster.execute("train()")
    notebook.push_variables("model", "optimizer")
    notebook.cluster.execute("optimizer.step(); train()")
    expected = notebook.namespace["model"].bias.item() - 0.1
    assert notebook.evaluate_on_ranks("model.bias.item()") == pytest.approx(expected, abs=1e-6)


def test_unpicklable_global_is_required_only_if_the_ranks_lack_it(notebook):
    definition = "import threading; lock = threading.Lock()"
    notebook.execute_in_kernel(f"""
        {definition}
        def is_locked(): return lock.locked()
        def report(): return is_locked()
    """)
    with pytest.raises(nbdist.CellError, match="global 'lock', which cannot be pickled"):
        notebook.push_variables("report")
    notebook.cluster.execute(f"{definition}; lock.acquire()")
    notebook.push_variables("report")
    assert notebook.evaluate_on_ranks("report()") is True


def test_failed_push_changes_no_global_or_class(notebook):
    notebook.execute_in_kernel("""
        lr = 1
        class Config: size = 1
        def get_lr(): return lr
        class FailsOnRankZero:
            def __reduce__(self): return eval, ("1 / __import__('nbdist').rank()",)
    """)
    notebook.push_variables("get_lr", "Config")
    notebook.execute_in_kernel("""
        lr, extra, Config.size, failing = 2, 2, 2, FailsOnRankZero()
        def get_lr(): return lr + extra
    """)
    with pytest.raises(nbdist.CellError, match="ZeroDivisionError"):
        notebook.push_variables("get_lr", "Config", "failing")
    assert notebook.evaluate_on_ranks("get_lr(), Config.size, 'extra' in dir()") == (1, 1, False)
    notebook.push_variables("get_lr", "Config")
    assert notebook.evaluate_on_ranks("get_lr(), Config.size") == (4, 2)


def test_setstate_sees_globals_of_the_same_push(notebook):
    notebook.execute_in_kernel("""
        import math
        class Root:
            def __setstate__(self, state): self.value = math.sqrt(state["value"])
        root = Root(); root.value = 9
    """)
    notebook.push_variables("root")
    assert notebook.evaluate_on_ranks("root.value") == 3


def test_run_prefers_kernel_names_and_adds_none_to_the_rank(notebook):
    notebook.cluster.execute("shard, scale, count = 10 + nbdist.rank(), -1, 0")
    notebook.execute_in_kernel("""
        scale, offset = 2, 100
        def compute():
            global count
            count += 1
            return shard * scale + offset
    """)
    assert notebook.cluster.run(notebook.namespace["compute"]) == [120, 122]
    assert notebook.evaluate_on_ranks("scale, count, 'offset' in dir()") == (-1, 1, False)


def test_run_sees_rank_variable_that_changes_during_the_call(notebook):
    notebook.cluster.execute("""
        lazy import colorsys
        loss = 9
        def train(): global loss, best; loss = best = 1
    """)
    notebook.execute_in_kernel("""
        def compute():
            import math
            train()
            class Nested: value = best
            return math.floor(loss), Nested.value, colorsys.ONE_THIRD, lambda: abs(loss)
    """)
    *values, get_loss = notebook.cluster.run(notebook.namespace["compute"])[0]
    assert (*values, get_loss()) == (1, 1, 1 / 3, 1)


@pytest.mark.slow
def test_compiled_function_in_run_sees_rank_variable(notebook):
    notebook.cluster.execute("scale = 3")
    notebook.execute_in_kernel("""
        import torch
        def compute():
            multiply = torch.compile(lambda x: x * scale * len(x), backend="eager")
            return [multiply(torch.ones(1)).item() for _ in range(2)]
    """)
    assert notebook.cluster.run(notebook.namespace["compute"]) == [[3, 3]] * 2


@pytest.mark.parametrize("is_run_first", [False, True])
def test_class_uses_kernel_names_in_run_and_rank_names_in_cells(notebook, is_run_first):
    notebook.execute_in_kernel("""
        scale = 1
        class Model:
            width = 1
            def forward(self): return scale
        model = Model()
        def call(model): return model.forward(), Model.width
    """)
    call, model = notebook.namespace["call"], notebook.namespace["model"]
    if is_run_first:
        assert notebook.cluster.run(call, model) == [(1, 1)] * 2
    notebook.push_variables("model")
    notebook.cluster.execute("scale = type(model).width = 5")
    notebook.execute_in_kernel("scale = Model.width = 2")
    assert notebook.cluster.run(call, model) == [(2, 2)] * 2
    assert notebook.evaluate_on_ranks("model.forward(), model.width") == (5, 5)


def test_moving_an_instance_keeps_its_class(notebook):
    notebook.execute_in_kernel("""
        class Base:
            registry = {}
            def __init_subclass__(cls): cls.registry[cls.__name__] = cls
        class Config(Base):
            lr, seen = 0.1, []
            def get_scale(self): return scale
            def get_name(self): return "kernel"
        scale, config = 1, Config()
    """)
    notebook.push_variables("Config")
    notebook.cluster.execute(
        "Config.lr = 0.5; Config.seen.append(1); Config.get_name = lambda _: 'rank'"
    )
    notebook.push_variables("config")
    notebook.cluster.execute("config = nbdist.broadcast_object(config); scale = 3")
    assert notebook.evaluate_on_ranks(
        "config.lr, config.seen, config.get_name(), config.get_scale(), "
        "Config.registry['Config'] is Config"
    ) == (0.5, [1], "rank", 3, True)
    pulled = notebook.cluster.pull("config", rank=0)
    assert (pulled.lr, pulled.seen, pulled.get_name(), pulled.get_scale()) == (0.1, [], "kernel", 1)


def test_class_that_came_along_is_refreshed_unless_rebound(notebook, capsys):
    notebook.execute_in_kernel("""
        class Config: lr, epochs = 1, 1
        def report(): return Config.lr, Config.epochs
    """)
    notebook.push_variables("report")
    notebook.cluster.execute("Config.epochs = 50")
    notebook.execute_in_kernel("Config.lr = Config.epochs = 2")
    notebook.push_variables("report")
    assert "own Config.epochs." in capsys.readouterr().out
    assert notebook.evaluate_on_ranks("report()") == (2, 50)


def test_pull_changes_no_kernel_variable_and_code_can_be_pushed_back(notebook):
    notebook.execute_in_kernel("scale = -1")
    notebook.cluster.execute("""
        scale = 2
        def get_scale(): return scale
        class Model:
            width = 1
            def forward(self): return scale
        model = Model()
    """)
    pulled = notebook.cluster.pull_many(["get_scale", "model"], rank=0)
    assert (pulled["get_scale"](), notebook.namespace["scale"]) == (2, -1)
    type(pulled["model"]).width = 8
    notebook.cluster.execute("scale = 3")
    model = notebook.cluster.pull("model", rank=0)
    assert (model.width, model.forward()) == (8, 3)
    notebook.cluster.push(**pulled)
    notebook.cluster.execute("scale = 4")
    assert notebook.evaluate_on_ranks("get_scale(), model.forward()") == (4, 4)
    assert notebook.cluster.run(eval("lambda: model.width", notebook.namespace))[0] == 1


@pytest.mark.parametrize("kind", DEFINITIONS)
def test_pushed_and_pulled_definition_behaves_like_the_original(notebook, kind):
    source, expression = DEFINITIONS[kind]
    imports = "import annotationlib, dataclasses, inspect, typing"
    notebook.execute_in_kernel(source)
    notebook.cluster.execute(imports)
    for _ in range(2):
        notebook.push_variables("moved")
    pulled = notebook.cluster.pull("moved", rank=1)
    notebook.execute_in_kernel(imports)
    expected = eval(expression, notebook.namespace)
    assert notebook.evaluate_on_ranks(expression) == expected
    assert eval(expression, notebook.namespace | {"moved": pulled}) == expected


def test_sentinel_keeps_its_identity(notebook):
    notebook.cluster.execute("SHARED = sentinel('SHARED')")
    notebook.execute_in_kernel("""
        SHARED, values = sentinel("SHARED"), [sentinel("LOCAL"), sentinel("LOCAL")]
        def is_default(value=SHARED): return value is SHARED
    """)
    notebook.push_variables("is_default", "values")
    assert notebook.evaluate_on_ranks("is_default(), values[0] is values[1]") == (True, False)
    assert notebook.evaluate_on_ranks("values") == notebook.namespace["values"]


@pytest.mark.slow
@pytest.mark.one_host
def test_script_refreshes_pushed_globals_after_restart():
    result = run_script("""
        import nbdist
        lr = 1
        def report(): return lr, shard
        with nbdist.Cluster(1) as cluster:
            cluster.push(report=report, shard=7)
            cluster.restart(keep=["report"])
            lr = 2
            cluster.push(report=report)
            cluster.execute("result = report()")
            assert cluster.pull("result") == cluster.run(report) == [(2, 7)]
    """)
    assert result.returncode == 0, result.stderr
