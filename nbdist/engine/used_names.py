"""Finds the variables whose present values a cell may read."""

import ast
import dis
import re
from collections.abc import Iterator
from types import CodeType

_LOAD_OPERATIONS = {"LOAD_NAME", "LOAD_GLOBAL", "DELETE_NAME", "DELETE_GLOBAL"}
_STORE_OPERATIONS = {"STORE_NAME", "STORE_GLOBAL"}
_DEFINITION_OPERATIONS = {"MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE", "EXTENDED_ARG"}
_FINAL_OPERATIONS = {
    *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
    *("RETURN_VALUE", "RAISE_VARARGS", "RERAISE"),
}
"""The next instruction does not follow them."""
_DYNAMIC_LOOKUPS = {"get_ipython", "eval", "exec", "globals", "locals", "vars"}
"""Code that uses one may name variables in its strings, as `%time train()` does."""


def find_cell_inputs(source: str) -> set[str]:
    """Returns the names that the Python `source` reads on some path before it assigns them.

    A plain function reads its globals where its name is used, and other scopes where they begin.
    """
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    code = compile(source, "<cell>", "exec", flags, dont_inherit=True)
    bytecode = dis.Bytecode(code)
    instructions = list(bytecode)
    index_by_offset = {item.offset: index for index, item in enumerate(instructions)}
    function_by_index = _find_plain_functions(instructions)
    reads_by_function: dict[str, set[str]] = {}
    for index, name in function_by_index.items():
        reads_by_function.setdefault(name, set()).update(
            find_global_reads(instructions[index].argval)
        )
    names = _add_function_reads(_find_dynamic_names(code), reads_by_function)
    pending = [(0, frozenset[str]())]
    assigned_by_index: dict[int, frozenset[str]] = {}
    while pending:
        index, assigned = pending.pop()
        if (previous := assigned_by_index.get(index)) is not None:
            if previous <= assigned:
                continue
            assigned &= previous
        assigned_by_index[index], instruction = assigned, instructions[index]
        if instruction.opname in _LOAD_OPERATIONS:
            names |= _add_function_reads({instruction.argval}, reads_by_function) - assigned
        elif instruction.opname in _STORE_OPERATIONS:
            assigned |= {instruction.argval}
        elif isinstance(instruction.argval, CodeType) and index not in function_by_index:
            reads = find_global_reads(instruction.argval)
            names |= _add_function_reads(reads, reads_by_function) - assigned
        targets = [
            entry.target
            for entry in bytecode.exception_entries  # type: ignore[attr-defined]
            if entry.start <= instruction.offset < entry.end
        ]
        if instruction.jump_target is not None:
            targets.append(instruction.jump_target)
        pending += [(index_by_offset[target], assigned) for target in targets]
        if instruction.opname not in _FINAL_OPERATIONS:
            pending.append((index + 1, assigned))
    return names


def find_global_reads(code: CodeType) -> set[str]:
    """Returns the globals that a function or class body reads, also in its nested scopes."""
    return _find_dynamic_names(code) | {
        instruction.argval
        for scope in iterate_scopes(code)
        for instruction in dis.get_instructions(scope)
        if instruction.opname in _LOAD_OPERATIONS
    }


def _find_plain_functions(instructions: list[dis.Instruction]) -> dict[int, str]:
    """Returns the name of each undecorated function, by the index at which its code is loaded."""
    name_by_index = {}
    for index, instruction in enumerate(instructions):
        if isinstance(instruction.argval, CodeType):
            following = (
                i for i in instructions[index + 1 :] if i.opname not in _DEFINITION_OPERATIONS
            )
            if (consumer := next(following)).opname in _STORE_OPERATIONS:
                name_by_index[index] = consumer.argval
    return name_by_index


def _add_function_reads(names: set[str], reads_by_function: dict[str, set[str]]) -> set[str]:
    while reads := {read for name in names for read in reads_by_function.get(name, ())} - names:
        names = names | reads
    return names


def _find_dynamic_names(code: CodeType) -> set[str]:
    return {
        name
        for scope in iterate_scopes(code)
        if _DYNAMIC_LOOKUPS.intersection(scope.co_names)
        for constant in scope.co_consts
        if isinstance(constant, str | tuple)
        for name in re.findall(r"\w+", " ".join(map(str, _wrap_in_tuple(constant))))
    }


def _wrap_in_tuple(constant: object) -> tuple[object, ...]:
    return constant if isinstance(constant, tuple) else (constant,)


def iterate_scopes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_scopes(constant)
