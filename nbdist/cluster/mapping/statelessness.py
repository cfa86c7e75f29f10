"""Recognises simple arithmetic, for which isolation would cost a hundred times the call."""

import builtins
import dis
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any

from nbdist.protocol.maps import SCALAR_TYPES

_MODULE_NAMES = {"cmath", "math", "operator", "_operator", "time"}
_BUILTIN_NAMES = (
    "abs all any bin bool chr complex dict divmod enumerate float format hex int isinstance len "
    "list map max min ord pow print range repr reversed round set sorted str sum tuple zip"
)
_BUILTINS = {name: getattr(builtins, name) for name in _BUILTIN_NAMES.split()}
_ASSIGNMENTS = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR"}
_MAX_CALL_DEPTH = 4


def is_stateless(value: Any, depth: int = 0) -> bool:
    """Whether calls of `value` with scalars cannot affect each other. False if that is unknown."""
    if type(value) in SCALAR_TYPES or type(value) in (str, bytes):
        return True
    if any(value is builtin for builtin in _BUILTINS.values()):
        return True
    if type(value) is MethodDescriptorType:
        return value.__objclass__ is str
    if type(value) is BuiltinFunctionType:
        value = value.__self__
    if type(value) is ModuleType:
        return value.__name__ in _MODULE_NAMES
    if type(value) is not FunctionType or vars(value) or depth > _MAX_CALL_DEPTH:
        return False
    values = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    try:
        values += [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:  # the variable is unbound
        return False
    return all(is_stateless(used, depth + 1) for used in values) and _is_code_stateless(
        value.__code__, value, depth
    )


def _is_code_stateless(code: CodeType, function: FunctionType, depth: int) -> bool:
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        match instruction.opname:
            case "LOAD_GLOBAL" if name in function.__globals__:
                is_allowed = is_stateless(function.__globals__[name], depth + 1)
            case "LOAD_GLOBAL" | "LOAD_NAME":
                is_allowed = name in _BUILTINS
            case "IMPORT_NAME":
                is_allowed = name in _MODULE_NAMES
            case "STORE_DEREF" | "DELETE_DEREF":
                is_allowed = name not in function.__code__.co_freevars
            case operation:
                is_allowed = operation not in _ASSIGNMENTS
        if not is_allowed:
            return False
    nested_codes = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return all(_is_code_stateless(nested_code, function, depth) for nested_code in nested_codes)
