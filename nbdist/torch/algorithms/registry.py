"""The table of algorithms by name, and the handling of the `algorithm` argument."""

import copy
import inspect
from typing import Any

import torch

from ..sparse import find_sparse_parameter_ids
from .asynchronous import Asynchronous
from .base import Algorithm
from .bytegrad import ByteGrad
from .decentralized import Decentralized
from .gradient_allreduce import GradientAllreduce
from .low_precision import LowPrecisionDecentralized
from .qadam import QAdam

ALGORITHMS: dict[str, type[Algorithm]] = {
    "gradient_allreduce": GradientAllreduce,
    "bytegrad": ByteGrad,
    "decentralized": Decentralized,
    "low_precision_decentralized": LowPrecisionDecentralized,
    "qadam": QAdam,
    "async": Asynchronous,
}


def create_algorithm(algorithm: object, options: dict[str, Any]) -> Algorithm:
    """Returns a new instance from a name, a subclass, or an instance, which is copied."""
    if isinstance(algorithm, Algorithm):
        if options:
            raise TypeError(
                f"algorithm is an instance of {type(algorithm).__name__}, so pass the options "
                f"{[*options]} to its constructor"
            )
        return copy.copy(algorithm)
    algorithm_class = algorithm
    if isinstance(algorithm, str):
        algorithm_class = ALGORITHMS.get("_".join(algorithm.replace("-", " ").lower().split()))
    if not (isinstance(algorithm_class, type) and issubclass(algorithm_class, Algorithm)):
        raise ValueError(
            f"algorithm must be {', '.join(ALGORITHMS)} or an Algorithm, got {algorithm!r}"
        )
    signature = inspect.signature(algorithm_class)
    try:
        signature.bind(**options)
    except TypeError as error:
        option_names = ", ".join(signature.parameters) or "none"
        raise TypeError(
            f"{get_algorithm_name(algorithm_class)} {error}. Its options: {option_names}"
        ) from None
    instance = algorithm_class(**options)
    if instance.hierarchical not in (True, False, None):
        raise TypeError(f"hierarchical must be True, False or None, got {instance.hierarchical!r}")
    return instance


def get_algorithm_name(algorithm_class: type[Algorithm]) -> str:
    """Returns the key in `ALGORITHMS`, or the class name of a user's algorithm."""
    names = (name for name, registered in ALGORITHMS.items() if registered is algorithm_class)
    return next(names, algorithm_class.__name__)


def describe_algorithm(algorithm: Algorithm) -> str:
    """Returns the name and the scalar options, which can be compared across ranks as text."""
    scalars = {k: v for k, v in vars(algorithm).items() if isinstance(v, str | int | float | None)}
    return f"{get_algorithm_name(type(algorithm))} {scalars}"


def validate_algorithm(
    algorithm: Algorithm, compression: str | None, model: torch.nn.Module | None
) -> None:
    """Raises `ValueError` if an attached algorithm does not support its configuration."""
    if algorithm.is_plain_averaging:
        return
    try:
        if compression:
            raise ValueError(f"compression={compression!r} requires gradient_allreduce")
        if find_sparse_parameter_ids(model):
            raise ValueError("sparse gradients require gradient_allreduce")
        if any(parameter.is_complex() for parameter in algorithm.list_trainable_parameters()):
            raise ValueError("complex parameters require gradient_allreduce")
        is_lbfgs = isinstance(algorithm.optimizer, torch.optim.LBFGS)
        if is_lbfgs and algorithm.overrides_method("step"):
            raise ValueError("LBFGS requires equal gradients on all ranks")
        algorithm.check()
    except ValueError as error:
        name = get_algorithm_name(type(algorithm))
        raise ValueError(f"cannot use algorithm={name!r}: {error}") from None
