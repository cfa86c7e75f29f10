"""Pickles deferred annotations as their values, with forward references for undefined names.

An `__annotate__` function itself is unsuitable: its closure holds the whole namespace of a class.
"""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

type Annotate = Callable[[int], dict[str, Any]]


def capture_annotations(owner: Any) -> Annotate | None:
    """A picklable `__annotate__` for a function or class, or None if it has none."""
    if getattr(owner, "__annotate__", None) is None:
        return None
    import annotationlib

    annotations: dict[int, dict[str, Any]] = {}
    for annotation_format in annotationlib.Format.STRING, annotationlib.Format.FORWARDREF:
        with suppress(Exception):  # an invalid annotation is no error until it is evaluated
            annotations[annotation_format] = annotationlib.get_annotations(
                owner, format=annotation_format
            )
    return functools.partial(_select_annotations, annotations)


def reduce_forward_reference(reference: Any) -> tuple[Any, ...]:
    """Omits the namespaces that `reference` has captured. Its owner provides them again."""
    create_reference = functools.partial(
        reference.__class__,
        module=reference.__forward_module__,
        owner=reference.__owner__,
        is_class=reference.__forward_is_class__,
    )
    return create_reference, (reference.__resolved_str__,)


def _select_annotations(
    annotations: dict[int, dict[str, Any]], annotation_format: int
) -> dict[str, Any]:
    """The last format that could be evaluated substitutes for any other."""
    return dict(annotations.get(annotation_format, next(reversed(annotations.values()), {})))
