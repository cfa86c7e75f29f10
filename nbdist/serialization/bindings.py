"""Records the imports and definitions in a rank's cells, which a restart gives to new ranks.

A definition is not always equal on all ranks: `def f(x, offset=rank)` holds a value of its own.
"""

import ast
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .change_log import ABSENT
from .receiver import pushed_checksums

_RANK_SPECIFIC_CALL = re.compile(r"(\b|_)(rank|size|current_device|getpid|gethostname)$|\brand")
RANK_SPECIFIC_INPUT = "a call whose result depends on the rank"


@dataclass
class Bindings:
    """What the statements of the cells so far bind, whether or not they were executed."""

    modules: dict[str, None] = field(default_factory=dict)
    """The names of the imported modules, in order."""
    attributes: dict[str, tuple[str, str]] = field(default_factory=dict)
    """By variable, the module and attribute of `from module import attribute`."""
    definition_inputs: dict[str, set[str]] = field(default_factory=dict)
    """By function or class, the variables that were read to define it."""

    def find_import(self, name: str, value: Any) -> ImportedAttribute | None:
        """Returns a reference to the attribute if the variable `name` still holds it."""
        module, attribute = self.attributes.get(name, ("", ""))
        is_current = (
            getattr(sys.modules.get(module), "__dict__", {}).get(attribute, ABSENT) is value
        )
        return ImportedAttribute(module, attribute) if is_current else None

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling updates the receiver's `bindings`."""
        return _restore_bindings, (self.modules, self.attributes, self.definition_inputs)


bindings = Bindings()


@dataclass
class ImportedAttribute:
    """Unpickles as the receiver's own attribute, of which a copy might have no effect."""

    module: str
    attribute: str

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (sys.modules[self.module], self.attribute)


class BindingRecorder(ast.NodeTransformer):
    """Updates `bindings` and `pushed_checksums` for each cell, and does not modify the cell."""

    def visit(self, node: ast.AST) -> ast.AST:
        _record_statements(node, set())
        return node


def _record_statements(parent: ast.AST, conditions: set[str]) -> None:
    """`conditions` are the inputs of the enclosing `if` statements."""
    for node in ast.iter_child_nodes(parent):
        match node:
            case ast.Import(names=aliases):
                bindings.modules |= dict.fromkeys(alias.name for alias in aliases)
            case ast.ImportFrom(module=str(module), names=aliases):
                bindings.modules[module] = None
                bindings.attributes |= {a.asname or a.name: (module, a.name) for a in aliases}
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                pushed_checksums.pop(node.name, None)
                bindings.definition_inputs[node.name] = conditions | _find_inputs([node])
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Lambda()):
                pushed_checksums.pop(name, None)
                bindings.definition_inputs[name] = conditions | _find_inputs([node.value])
            case ast.If():
                _record_statements(node, conditions | _find_inputs([node.test]))
            case ast.Name(id=name, ctx=ast.Store()):
                pushed_checksums.pop(name, None)
                bindings.definition_inputs.pop(name, None)
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                _record_modification(node, parent, conditions)
            case ast.stmt() | ast.ExceptHandler() | ast.withitem() | ast.match_case():
                _record_statements(node, conditions)
            case ast.Tuple() | ast.List() | ast.Starred() if isinstance(node.ctx, ast.Store):
                _record_statements(node, conditions)


def _record_modification(target: ast.expr, statement: ast.AST, conditions: set[str]) -> None:
    """The value on this rank cannot tell, since `x[0] += rank` leaves that of rank 0 unchanged."""
    while isinstance(target, ast.Attribute | ast.Subscript):
        target = target.value
    if isinstance(target, ast.Name):
        pushed_checksums.pop(target.id, None)
        if target.id in bindings.definition_inputs:
            bindings.definition_inputs[target.id] |= conditions | _find_inputs([statement])


def _find_inputs(nodes: Iterable[ast.AST]) -> set[str]:
    names: set[str] = set()
    for node in nodes:
        inputs = _find_inputs(_list_evaluated_children(node))
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            inputs.add(node.id)
        elif isinstance(node, ast.Call) and _RANK_SPECIFIC_CALL.search(ast.unparse(node.func)):
            inputs.add(RANK_SPECIFIC_INPUT)
        names |= inputs
    return names


def _list_evaluated_children(node: ast.AST) -> Iterator[ast.AST]:
    """Omits the bodies of functions, and annotations."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        yield from getattr(node, "decorator_list", ())
        yield from filter(None, [*node.args.defaults, *node.args.kw_defaults])
    elif isinstance(node, ast.AnnAssign):
        yield from filter(None, [node.value])
    else:
        yield from ast.iter_child_nodes(node)


def _restore_bindings(
    modules: dict[str, None],
    attributes: dict[str, tuple[str, str]],
    definition_inputs: dict[str, set[str]],
) -> None:
    bindings.modules |= modules
    bindings.attributes |= attributes
    bindings.definition_inputs |= definition_inputs
