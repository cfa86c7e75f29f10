"""The `out` argument of the collectives whose result has another shape than their input."""

from typing import Any

from .operands import Operand, describe_operand, get_value_kind


def validate_output(operand: Operand, x: Any, out: Any) -> Operand:
    """Makes `out`, unless it is None, the destination of `operand`, which wraps `x`."""
    if out is None:
        return operand
    kind = get_value_kind(type(x))
    if kind not in ("array", "tensor") or get_value_kind(type(out)) != kind:
        raise TypeError(
            "x and out must be two arrays or two tensors, "
            f"got {type(x).__name__} and {type(out).__name__}"
        )
    if operand.requires_grad:
        raise ValueError("out does not support autograd; omit it, or pass x.detach()")
    operand.output = Operand(out, inplace=True)
    return operand


def fill_output(out: Any, result: Any, x: Any) -> Any:
    """Returns `out` with the values of `result`. A transport has written only an `out` that fits.

    The result's row count is known only now, so the peers' calls succeed even if this raises.
    """
    if result is out:
        if not out.ndim or out.shape[1:] != x.shape[1:]:
            raise ValueError(
                f"out is {describe_operand(out)}, but the rows of x are {list(x.shape[1:])}"
            )
        return out
    if get_value_kind(type(result)) not in ("array", "tensor") or (
        describe_operand(out) != describe_operand(result)
    ):
        raise ValueError(
            f"out is {describe_operand(out)}, but the result is {describe_operand(result)}"
        )
    (out.detach() if get_value_kind(type(out)) == "tensor" else out)[...] = result
    return out
