"""Identifies the classes that one distributed cell has defined on several ranks.

They are unrelated for cloudpickle. An instance that is pulled from one rank and pushed back would
therefore fail `isinstance` on all others.
"""

import weakref
import zlib

from .receiver import RECEIVED_ATTRIBUTES, Namespace, resident_classes

type ClassKey = tuple[int, int, str, int]
"""The job's id, a checksum of its cell, and the class's name and first line."""

class_keys: weakref.WeakKeyDictionary[type, ClassKey] = weakref.WeakKeyDictionary()
"""Includes the copies of other processes' classes."""


def register_cell_classes(namespace: Namespace, job_id: int, code: str) -> None:
    """Assigns keys to the classes that a rank's cell has defined."""
    for name, cls in list(namespace.items()):
        if (
            issubclass(type(cls), type)
            and (cls.__module__, cls.__qualname__) == ("__main__", name)
            and cls not in resident_classes
            and RECEIVED_ATTRIBUTES not in vars(cls)
        ):
            checksum = zlib.crc32(code.encode(errors="replace"))
            class_keys[cls] = job_id, checksum, name, vars(cls).get("__firstlineno__", 0)
            resident_classes.add(cls)


def find_cell_class(key: ClassKey) -> type | None:
    """Returns this rank's own class for `key`, if it has one."""
    matches = (cls for cls, other_key in class_keys.items() if other_key == key)
    return next((cls for cls in matches if cls in resident_classes), None)
