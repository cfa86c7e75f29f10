"""Tells the supervisor what a restart can do with each of a rank's variables."""

import copy
import gc
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from nbdist.collectives.group import Group
from nbdist.collectives.world import get_world, local_rank
from nbdist.compat.cloudpickle import is_pickled_by_reference
from nbdist.serialization.bindings import bindings
from nbdist.serialization.fingerprints import Fingerprint, compute_fingerprints
from nbdist.serialization.immutability import is_immutable, is_lazy_import
from nbdist.serialization.pickling import Pickler
from nbdist.serialization.pushed_values import is_pushed_and_unchanged
from nbdist.serialization.receiver import FunctionGlobals, get_main_namespace
from nbdist.serialization.reducers import Reducer
from nbdist.serialization.transfers import use_reducer
lazy from nbdist.torch.transfer.classification import TorchClassifier
lazy from nbdist.torch.transfer.rules import create_summarizer

from .tasks import RESULT_KEY, Objects
from .variables import RestartRules, list_variable_names


@dataclass
class VariableReport:
    """One rank's variable. The ids are those of objects in that rank's process."""

    error: str = ""
    """Why it cannot move to the new world, if it cannot."""
    is_replicated: bool = False
    """Whether all ranks are known to have had this value, given that they have had `inputs`."""
    is_pushed: bool = False
    is_sharded: bool = False
    has_training_state: bool = False
    inputs: set[str] = field(default_factory=set)
    """The variables that were read to define a function or class."""
    fingerprint: Fingerprint | None = None
    collective_objects: dict[int, str] = field(default_factory=dict)
    """By id and in order, labels of the objects whose unpickling is a collective."""
    model_ids: set[int] = field(default_factory=set)
    """Of the modules with trained weights that it reaches."""


def survey_variables(
    shell: Any, new_size: int, has_new_ranks: bool, compared_names: Sequence[str]
) -> Objects:
    """Returns a `VariableReport` by name. Those of `compared_names` always have a fingerprint."""
    variables = collect_variables(shell, list_variable_names(shell))
    surveyor = _Surveyor(variables, new_size, has_new_ranks)
    reports = {
        name: surveyor.survey_variable(name, value, name in compared_names)
        for name, value in variables.items()
    }
    return {RESULT_KEY: reports}


def collect_variables(shell: Any, names: Sequence[str]) -> Objects:
    """Returns the values to pickle, in which a reference replaces an imported attribute."""
    namespace = shell.user_ns
    return {name: bindings.find_import(name, namespace[name]) or namespace[name] for name in names}


def limit_function_globals(reducer: Reducer, names: Collection[str]) -> Reducer:
    """Variables move by name, so a function carries only the immutable globals among `names`.

    It needs those if unpickling calls it, as it does `__setstate__`.
    """

    def reduce_object(value: Any) -> Any:
        if type(value) is not FunctionGlobals or value.origin != "main":
            return reducer(value)
        values = {n: item for n, item in value.values.items() if n in names and is_immutable(item)}
        implicit_names = [name for name in value.implicit_names if name in values]
        return replace(value, values=values, implicit_names=implicit_names).__reduce_ex__(5)

    return reduce_object


class _Surveyor:
    def __init__(self, variables: Objects, new_size: int, has_new_ranks: bool) -> None:
        self._has_new_ranks = has_new_ranks
        self._torch = TorchClassifier(new_size, has_new_ranks) if "torch" in sys.modules else None
        self._summarize = create_summarizer() if self._torch else lambda _: None
        self._rules = RestartRules(variables, is_same_world=new_size == get_world().size)

    def survey_variable(self, name: str, value: Any, is_compared: bool) -> VariableReport:
        report = VariableReport(is_sharded=name in self._rules.sharded_names)
        try:
            pickler = Pickler(SimpleNamespace(write=lambda _: None), lambda _: None)
            with use_reducer(limit_function_globals(self._create_visitor(report), ())):
                pickler.dump(value)
            report.is_pushed = is_pushed_and_unchanged(name, value)
            is_code = not report.is_pushed and _is_code(name, value)
            report.inputs = bindings.definition_inputs.get(name, set()) if is_code else set()
            report.is_replicated = report.is_pushed or is_code or self._is_replicated(value)
            if is_compared or (report.is_replicated and not report.is_pushed):
                report.fingerprint = self._compute_fingerprint(value)
        except Exception as error:
            report.error = str(error).partition("\n")[0] or type(error).__name__
            if self._torch:
                report.model_ids = set(map(id, _find_objects(value, self._torch.is_trained_model)))
        return report

    def _create_visitor(self, report: VariableReport) -> Reducer:
        def visit_object(value: Any) -> Any:
            if isinstance(value, Group) and value is not get_world() and self._has_new_ranks:
                report.collective_objects[id(value)] = str(list(value.ranks))
            if isinstance(value, BaseException):  # unpickling often lacks an argument of __init__
                copy.copy(value)
            if self._torch:
                self._torch.require_valid_object(value)
                report.has_training_state |= self._torch.is_training_state(value)
                if self._torch.is_trained_model(value):
                    report.model_ids.add(id(value))
                if self._torch.is_restored_collectively(value):
                    report.collective_objects[id(value)] = type(value).__name__
                if _is_tensor_data(value, report):
                    return tuple, ()
            return self._rules.reduce_object(value)

        return visit_object

    def _is_replicated(self, value: Any) -> bool:
        """Includes containers of only such objects, as in `list(model.parameters())`."""
        if type(value) is dict and all(type(key) is str for key in value):
            value = list(value.values())
        if type(value) in (list, tuple):
            return bool(value) and all(map(self._is_replicated, value))
        return bool(self._torch and self._torch.is_replicated(value))

    def _compute_fingerprint(self, value: Any) -> Fingerprint:
        def summarize_object(part: Any) -> Any:
            if self._torch and self._torch.is_synchronized_by_recovery(part):
                return type(part).__name__
            return self._summarize(part)

        rank_numbers = {get_world().rank, local_rank()}
        with use_reducer(self._rules.reduce_object):
            return compute_fingerprints({"": value}, {}, rank_numbers, summarize_object)[""]


def _is_tensor_data(value: Any, report: VariableReport) -> bool:
    """A shard is not gathered yet, and pickling a GPU's storage would copy it to the host."""
    is_shard = report.is_sharded and isinstance(value, sys.modules["torch"].Tensor)
    return is_shard or type(value).__module__ == "torch.storage"


def _is_code(name: str, value: Any) -> bool:
    """Whether `value` is an import, a class, or a function other than a closure over data."""
    if is_lazy_import(value) or type(value).__module__ in (bindings.__module__, "typing"):
        return True
    if issubclass(type(value), ModuleType | type):
        return True
    if name in bindings.definition_inputs and callable(value):
        return True
    if type(value) is BuiltinFunctionType:
        return isinstance(value.__self__, ModuleType | None)
    return type(value) is FunctionType and (is_pickled_by_reference(value) or not value.__closure__)


def _find_objects(root: object, predicate: Callable[[Any], bool]) -> Iterator[object]:
    """Searches an object that cannot be pickled, without following code or globals."""
    pending, visited_ids = [root], {id(get_main_namespace())}
    while pending:
        value = pending.pop()
        if id(value) in visited_ids or issubclass(type(value), ModuleType | type | FunctionType):
            continue
        visited_ids.add(id(value))
        pending += gc.get_referents(value)
        with suppress(ReferenceError):  # a dead weak proxy
            if predicate(value):
                yield value
