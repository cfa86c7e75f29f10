"""Plays random notebook histories in a real kernel, and compares every step with a model.

`HISTORY_SEEDS="7 8 9"` replaces the seeds of the slow test.
"""

import ast
import os
import random
import re

import pytest
from notebook_model import INSTANCE, MODULE, UNDEFINED, Function, Process
from support import split_lines_by_rank

DATA_NAMES = ["alpha", "beta", "gamma"]
FUNCTION_NAMES = ["inner", "middle", "outer"]  # each may call earlier ones
ALL_NAMES = [*DATA_NAMES, *FUNCTION_NAMES, "library", "instance"]
EXPRESSIONS = (
    {name: name for name in DATA_NAMES}
    | {name: f"{name}()" for name in FUNCTION_NAMES}
    | {"library": "library.VERSION", "instance": "instance.attribute"}
)
ASSIGNMENT_TEMPLATES = [
    "{name} = {value}",
    "{name}, _ = {value}, None",
    "for {name} in [{value}]: pass",
    "if True: {name} = {value}",
    "_ = ({name} := {value})",
]
PROBE_SOURCE = f"""
def print_variables(namespace):
    results = {{}}
    for name, expression in {EXPRESSIONS}.items():
        try:
            results[name] = eval(expression, namespace)
        except NameError:
            results[name] = {UNDEFINED!r}
    print(results)
"""
PROBE_CELL = "__import__('probe').print_variables(globals())"


class History:
    """Each action runs cells and updates the model. One that does not apply does nothing."""

    def __init__(self, kernel, seed):
        self.kernel, self.random, self.cells = kernel, random.Random(seed), []
        self.local, self.ranks = Process(class_attribute=0), [Process(), Process()]
        self.module_version = 0

    def play_steps(self, step_count, restart_count):
        self.reset_notebook()
        weights = {
            self.change_kernel_data: 5,
            self.define_kernel_function: 4,
            self.change_rank_data: 5,
            self.define_rank_function: 1,
            self.delete_variable: 4,
            self.change_class_attribute: 2,
            self.push_variables: 9,
            self.pull_variable: 3,
            self.run_function: 2,
            self.reload_module: 1,
            self.fail_transfer: 1,
        }
        actions = self.random.choices(list(weights), list(weights.values()), k=step_count)
        restarts = [self.restart_same_ranks, self.restart_other_ranks, self.restart_same_ranks]
        for index in range(restart_count):
            actions.insert(self.random.randrange(step_count // 3, step_count), restarts[index % 3])
        for action in actions:
            action()
            self.assert_matches_model()

    def run_cell(self, code, should_fail=False):
        self.cells.append(code)
        reply = self.kernel.run(code)
        assert (reply.error is not None) == should_fail, reply.traceback + reply.text
        return reply

    def assert_matches_model(self):
        lines = split_lines_by_rank(self.kernel.run_checked(f"%%distributed\n{PROBE_CELL}").text)
        actual = {rank: ast.literal_eval(line) for rank, [line] in lines.items()}
        actual["kernel"] = ast.literal_eval(self.kernel.run_checked(PROBE_CELL).text)
        assert actual == {
            key: {name: process.evaluate_variable(name, self.module_version) for name in ALL_NAMES}
            for key, process in [*enumerate(self.ranks), ("kernel", self.local)]
        }

    def choose_names(self, candidates, max_count=1):
        candidates = sorted(candidates)
        return self.random.sample(
            candidates, min(len(candidates), self.random.randint(1, max_count))
        )

    def choose_ranks(self):
        """Returns the `--ranks` option for all ranks or for one, and their models by rank."""
        rank = self.random.randrange(len(self.ranks))
        if self.random.random() < 0.5:
            return f"--ranks {rank}", {rank: self.ranks[rank]}
        return "", dict(enumerate(self.ranks))

    def get_common_names(self, candidates):
        return set(candidates).intersection(*(rank.variables for rank in self.ranks))

    def reset_notebook(self):
        (self.kernel.directory / "probe.py").write_text(PROBE_SOURCE)
        (self.kernel.directory / "library.py").touch()
        self.run_cell(
            "%reset -f\nimport importlib, pathlib, threading, library, nbdist\n"
            "class Settings: attribute = 0\ninstance = Settings()\nlock = threading.Lock()\n"
            "alpha, beta, gamma = 0, 1, []"
        )
        self.local.variables = {"alpha": 0, "beta": 1, "gamma": []}
        self.local.variables |= {"library": MODULE, "instance": INSTANCE}
        self.reload_module()
        for name in FUNCTION_NAMES:
            self.run_cell(self.define_function(name, [self.local]))
        self.run_cell("%distributed stop\n%distributed start -n 2")

    def change_data(self, processes):
        """Returns a statement that mutates or rebinds a variable, often to its current value."""
        refreshable_names = sorted(processes[0].refreshable_names.intersection(DATA_NAMES))
        name = self.random.choice(DATA_NAMES + 5 * refreshable_names)
        number = self.random.randrange(100)
        values = [process.variables.get(name) for process in processes]
        if all(isinstance(value, list) for value in values) and self.random.random() < 0.6:
            for value in values:
                value.append(number)
            return f"{name}.append({number})"
        current = values[0] if isinstance(values[0], int) else number
        value = self.random.choice([current, number] * 3 + [[number]])
        for process in processes:
            process.assign_variable(name, value)
        return self.random.choice(ASSIGNMENT_TEMPLATES).format(name=name, value=value)

    def define_function(self, name, processes):
        candidates = [*DATA_NAMES, "library", *FUNCTION_NAMES[: FUNCTION_NAMES.index(name)]]
        function = Function(len(self.cells), tuple(self.choose_names(candidates, 4)))
        for process in processes:
            process.assign_variable(name, function)
        result = f"({function.version}, {', '.join(map(EXPRESSIONS.get, function.global_names))})"
        return self.random.choice([f"def {name}(): return {result}", f"{name} = lambda: {result}"])

    def change_kernel_data(self):
        self.run_cell(self.change_data([self.local]))

    def define_kernel_function(self):
        self.run_cell(self.define_function(self.random.choice(FUNCTION_NAMES), [self.local]))

    def change_rank_data(self):
        """A cell that fails keeps the effects of the statements before the failure."""
        option, ranks = self.choose_ranks()
        code = f"%%distributed {option}\n{self.change_data(list(ranks.values()))}"
        if should_fail := self.random.random() < 0.3:
            code += f"\nassert nbdist.rank() != {max(ranks)}"
        self.run_cell(f"{code}\nif False: alpha = beta = gamma = None", should_fail)

    def define_rank_function(self):
        option, ranks = self.choose_ranks()
        code = self.define_function(self.random.choice(FUNCTION_NAMES), ranks.values())
        self.run_cell(f"%%distributed {option}\n{code}")

    def delete_variable(self):
        header, processes = "%%distributed\n", self.ranks
        if self.random.random() < 0.2:
            header, processes = "", [self.local]
        candidates = {*DATA_NAMES, *FUNCTION_NAMES}.intersection(*(p.variables for p in processes))
        for name in self.choose_names(candidates, 3 if header else 1):
            self.run_cell(f"{header}del {name}")
            for process in processes:
                process.delete_variable(name)

    def change_class_attribute(self):
        rank, number = self.random.randrange(len(self.ranks)), self.random.randrange(100)
        header, process = self.random.choice(
            [("", self.local), (f"%%distributed --ranks {rank}\n", self.ranks[rank])]
        )
        if "instance" in process.variables:
            self.run_cell(f"{header}type(instance).attribute = {number}")
            process.class_attribute = number

    def push_variables(self):
        candidates = self.local.variables.keys()
        if self.random.random() < 0.8:
            candidates &= {*FUNCTION_NAMES, "instance"}
        names = self.choose_names(candidates, 2)
        option, ranks = self.choose_ranks()
        reply = self.run_cell(
            f"%%distributed {option} --push {','.join(names)}\npass"
            if option
            else f"%distributed push {' '.join(names)}"
        )
        lines = split_lines_by_rank(reply.text)
        for rank, process in ranks.items():
            retained = process.receive_push(self.local, names)
            differing = {n for n in retained if process.variables[n] != self.local.variables[n]}
            reported = set(re.findall(r"\w+", " ".join(lines.get(rank, [])))) & set(ALL_NAMES)
            assert differing <= reported <= retained, f"rank {rank} reported {reported}"

    def pull_variable(self):
        rank = self.random.randrange(len(self.ranks))
        process = self.ranks[rank]
        for name in self.choose_names(process.variables.keys() - {"library"}):
            if name in FUNCTION_NAMES:
                expected = process.evaluate_variable(name, self.module_version)
                self.assert_result(f"pull({name!r}, rank={rank})()", expected, [expected])
            elif self.get_common_names({name} - {"instance"}) and self.random.random() < 0.3:
                self.run_cell(f"%distributed pull {name}")
                self.local.assign_variable(name, [rank.variables[name] for rank in self.ranks])
            else:
                self.run_cell(f"%distributed pull {name}@{rank}")
                self.local.assign_variable(name, process.variables[name])

    def run_function(self):
        """Kernel functions prefer the kernel's globals, and a rank's functions use the rank's."""
        for name in self.choose_names(self.local.variables.keys() & FUNCTION_NAMES):
            results = []
            for rank in self.ranks:
                rank_results = {
                    used: rank.evaluate_variable(used, self.module_version) for used in ALL_NAMES
                }
                merged = Process(rank_results | self.local.variables)
                results.append(merged.evaluate_variable(name, self.module_version))
            self.assert_result(f"run({name})", results, results)

    def assert_result(self, method_call, expected, call_results):
        should_fail = UNDEFINED in call_results
        reply = self.run_cell(f"print(nbdist.current_cluster().{method_call})", should_fail)
        assert UNDEFINED in reply.traceback if should_fail else reply.text.strip() == str(expected)

    def reload_module(self):
        """The file's size changes, since a cached .pyc is valid for one size and second."""
        self.module_version += 1
        source = f"VERSION = {self.module_version}" + "\n" * self.module_version
        self.run_cell(
            f"pathlib.Path('library.py').write_text({source!r})\nimportlib.reload(library)"
        )

    def fail_transfer(self):
        """None of these commands changes a variable."""
        [name] = self.choose_names(self.local.variables)
        commands = [f"push {name} lock", f"pull {name} missing", f"restart --keep {name},missing"]
        self.run_cell(f"%distributed {self.random.choice(commands)}", should_fail=True)

    def restart_same_ranks(self):
        # The docs do not say whether a refreshable variable stays so if it is kept by name.
        candidates = set().union(*(rank.variables for rank in self.ranks))
        candidates = candidates.difference(*(rank.refreshable_names for rank in self.ranks))
        names = self.choose_names(candidates, 5) if self.random.random() < 0.8 else []
        self.run_cell("%distributed restart" + "".join(f" --keep {name}" for name in names))
        self.ranks = [rank.create_successor(names) for rank in self.ranks]

    def restart_other_ranks(self):
        """A variable that differs by rank is kept only from an explicit source rank."""
        rank_count, source = 5 - len(self.ranks), self.random.randrange(len(self.ranks))
        command, variables = f"%distributed restart -n {rank_count}", {}
        for name in self.choose_names(self.get_common_names(DATA_NAMES)):
            variables[name] = self.ranks[source].variables[name]
            command += f" --keep {name}"
            if any(rank.variables[name] != variables[name] for rank in self.ranks):
                assert name in self.run_cell(command, should_fail=True).traceback
                self.assert_matches_model()
                command += f"@{source}"
        self.run_cell(command)
        self.ranks = [Process(variables).create_successor(variables) for _ in range(rank_count)]


def play_history(kernel, seed, step_count, restart_count):
    history = History(kernel, seed)
    try:
        history.play_steps(step_count, restart_count)
    except Exception as error:
        error.add_note(f"seed {seed}, after these cells:\n" + "\n# %%\n".join(history.cells))
        raise


def test_short_history_matches_model(kernel):
    play_history(kernel, seed=0, step_count=80, restart_count=1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", os.environ.get("HISTORY_SEEDS", "1 2 3 4").split())
def test_long_history_matches_model(kernel, seed):
    play_history(kernel, int(seed), step_count=150, restart_count=3)
