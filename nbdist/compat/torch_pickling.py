"""Reducers for parametrized modules and the results of `torch.compile`.

torch refuses to pickle the former. The latter hold the compiler's state, which either cannot be
pickled or loses options such as `fullgraph`. Both are rebuilt through torch's private names.
"""

import operator
import sys
from types import FunctionType
from typing import Any

lazy import torch

from .cloudpickle import is_pickled_by_reference

_DYNAMO_MODULE = "torch._dynamo.eval_frame"


def reduce_parametrized_module(value: Any) -> Any:
    """Each parametrized module has a generated class, with one property for each tensor."""
    get_state = vars(type(value)).get("__getstate__")
    if getattr(get_state, "__module__", None) != "torch.nn.utils.parametrize":
        return NotImplemented
    base_class: Any = type(value).__base__
    arguments = base_class, list(value.parametrizations)
    return _create_parametrized_module, arguments, base_class.__getstate__(value)


def _create_parametrized_module(base_class: Any, tensor_names: list[str]) -> Any:
    from torch.nn.utils import parametrize

    module = base_class.__new__(base_class)
    parametrize._inject_new_class(module)
    for name in tensor_names:
        parametrize._inject_property(module, name)
    return module


def reduce_compiled_object(value: Any) -> Any:
    """Reduces a compiled function or module to its original, which the receiver compiles anew."""
    if (dynamo := sys.modules.get(_DYNAMO_MODULE)) is None:
        return NotImplemented
    if type(value) is FunctionType:
        if value.__globals__ is not vars(dynamo) or "self" not in value.__code__.co_freevars:
            return NotImplemented
        if vars(value).get("_torchdynamo_wrapper_id") != id(value) or is_pickled_by_reference(
            value
        ):
            return NotImplemented
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        return operator.call, (
            cells["self"].cell_contents,
            vars(value)["_torchdynamo_orig_callable"],
        )
    if type(value) is dynamo.OptimizedModule:
        return operator.call, (value.dynamo_ctx, value._orig_mod)
    if type(value) is dynamo.OptimizeContext:
        options = {
            "nopython": value.fullgraph,
            "dynamic": value._dynamic,
            "dynamic_shapes": value._dynamic_shapes,
            "guard_filter_fn": value._hooks and value._hooks.guard_filter_fn,
            "isolate_recompiles": value._isolate_recompiles_id >= 0,
            "recompile_limit": value.callback._torchdynamo_orig_backend._recompile_limit,
        }
        return _create_compiler, (dynamo.innermost_backend(value.callback), options)
    return NotImplemented


def _create_compiler(backend: Any, options: dict[str, Any]) -> Any:
    return torch._dynamo.optimize(backend, **options)
