"""Detects that a rank's cell assigns a global that was pushed with a function.

Identity detects most rebinding, but not that of `debug = False` or `epochs = 5` to the same object.
"""

import ast
from collections.abc import Iterator

from .receiver import implicit_variables

_NESTED_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


class AssignmentRecorder(ast.NodeTransformer):
    """Makes a cell call `record_assignments` wherever it assigns one of `implicit_variables`."""

    def visit(self, node: ast.AST) -> ast.AST | list[ast.AST]:
        if not implicit_variables or isinstance(node, (*_NESTED_SCOPES, ast.expr)):
            return node
        self.generic_visit(node)
        if not isinstance(node, ast.stmt):
            return node
        if not (names := sorted(implicit_variables.keys() & _find_assigned_names(node))):
            return node
        source = f"__import__({__name__!r}, fromlist=['_']).record_assignments({names})"
        [call] = ast.parse(source).body
        for part in ast.walk(call):
            ast.copy_location(part, node)
        if body := getattr(node, "body", None):  # the header of a `for` or `with` assigns them
            body.insert(0, call)
        elif not isinstance(node, ast.Expr):
            return [node, call]
        else:  # a cell displays its last expression, which must therefore stay last
            return [call, node]
        return node


def record_assignments(names: list[str]) -> None:
    """Makes `names` the rank's own variables, which later pushes do not refresh."""
    for name in names:
        implicit_variables.pop(name, None)


def _find_assigned_names(node: ast.AST) -> Iterator[str]:
    """Omits nested statements and scopes."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif not isinstance(node, ast.AnnAssign) or node.value:
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.stmt | ast.Lambda | ast.comprehension):
                yield from _find_assigned_names(child)
