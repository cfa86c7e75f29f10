"""A model of the variables of a kernel and its ranks, written from docs/cluster.md.

A variable holds an int, a list, a `Function`, `MODULE` or `INSTANCE`.
"""

import copy
from dataclasses import dataclass, field

MODULE = "the module"
INSTANCE = "the instance"
UNDEFINED = "NameError"


@dataclass(frozen=True)
class Function:
    """Returns its version, and the result of evaluating each of its globals."""

    version: int
    global_names: tuple[str, ...]


@dataclass
class Process:
    """The state of the kernel or of one rank."""

    variables: dict = field(default_factory=dict)
    refreshable_names: set = field(default_factory=set)
    """The code and immutable values that came along with a push, and were not rebound since."""
    class_attribute: int | None = None
    """Of the class of `INSTANCE`. None while this process does not have that class."""

    def assign_variable(self, name, value):
        self.variables[name] = copy.deepcopy(value)
        self.refreshable_names.discard(name)

    def delete_variable(self, name):
        del self.variables[name]
        self.refreshable_names.discard(name)

    def find_dependencies(self, names):
        """Returns the defined globals that the functions in `names` use, directly or not."""
        dependencies = set()
        for name in names:
            if isinstance(function := self.variables.get(name), Function):
                used_names = self.variables.keys() & function.global_names
                dependencies |= used_names | self.find_dependencies(used_names)
        return dependencies

    def evaluate_variable(self, name, module_version):
        """Calls a function, and reads the attribute of the module or the instance."""
        value = self.variables.get(name, UNDEFINED)
        if isinstance(value, Function):
            results = [self.evaluate_variable(used, module_version) for used in value.global_names]
            return UNDEFINED if UNDEFINED in results else (value.version, *results)
        if value == MODULE:
            return module_version
        return self.class_attribute if value == INSTANCE else value

    def receive_push(self, kernel, names):
        """Returns the globals of the pushed code that keep this rank's values."""
        retained_names = set()
        for name in kernel.find_dependencies(names) - set(names):
            if name in self.variables and name not in self.refreshable_names:
                retained_names.add(name)
                continue
            self.assign_variable(name, kernel.variables[name])
            if not isinstance(kernel.variables[name], list):
                self.refreshable_names.add(name)
        for name in names:
            self.assign_variable(name, kernel.variables[name])
            if kernel.variables[name] == INSTANCE and self.class_attribute is None:
                self.class_attribute = kernel.class_attribute
        return retained_names

    def create_successor(self, kept_names):
        """Returns the rank that replaces this one in `restart --keep`."""
        names = (self.variables.keys() & kept_names) | self.find_dependencies(kept_names)
        variables = {name: copy.deepcopy(self.variables[name]) for name in names}
        class_attribute = self.class_attribute if INSTANCE in variables.values() else None
        return Process(variables, self.refreshable_names & names, class_attribute)
