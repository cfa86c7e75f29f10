"""Reads from a model's or callback's methods what their attributes' values do not tell."""

import dis
import inspect
import re
from collections.abc import Iterable, Iterator
from types import CodeType

_COLLECTIVE_PATTERN = re.compile(r"all_?gather|all_?reduce|gather_object|barrier|^broadcast$")


def calls_collective(owner: object, method_names: Iterable[str]) -> bool:
    """Whether the methods are written for several ranks, and combine their values themselves."""
    names = (name for code in _iterate_code(owner, method_names) for name in code.co_names)
    return any(map(_COLLECTIVE_PATTERN.search, names))


def find_counter_names(owner: object, method_names: Iterable[str]) -> set[str]:
    """The attributes that the methods add to, as in `self.total += n` or `self.hits[k] += 1`."""
    names = set()
    for code in _iterate_code(owner, method_names):
        instructions = [
            (instruction, (positions.lineno, positions.col_offset))
            for instruction in dis.get_instructions(code)
            if (positions := instruction.positions)
        ]
        starts = {start for instruction, start in instructions if instruction.argrepr == "+="}
        names |= {
            instruction.argval
            for instruction, start in instructions
            if instruction.opname == "LOAD_ATTR" and start in starts
        }
    return names


def _iterate_code(owner: object, method_names: Iterable[str]) -> Iterator[CodeType]:
    """Yields the user's code of the methods, and of the other methods that it names."""
    pending_names, visited_names = list(method_names), set()
    while pending_names:
        if (name := pending_names.pop()) in visited_names:
            continue
        visited_names.add(name)
        for base in type(owner).__mro__:
            method = vars(base).get(name)
            if inspect.isfunction(method) and not base.__module__.startswith(
                ("lightning.", "torch.")
            ):
                code = getattr(inspect.unwrap(method), "__code__", method.__code__)
                pending_names += code.co_names
                yield code
