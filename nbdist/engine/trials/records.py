"""Records of the shallow state of Python objects, which restore that state in place."""

import gc
import itertools
import operator
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from nbdist.errors import NbdistError
from nbdist.serialization.change_log import ABSENT, get_binding, set_binding

CONTAINER_TYPES = (OrderedDict, dict, list, set, deque, bytearray, array)
"""A subclass precedes its base."""

_MAX_IDENTITY_CHECKS = 10_000


class Record:
    """Is created before a sweep's first trial."""

    is_slow = False
    """Whether `restore_state` takes long even if nothing has changed."""

    def protect_state(self) -> None:
        """Called before each trial."""

    def restore_state(self) -> bool | None:
        """Called after each trial. Raises `NbdistError` for a change that cannot be undone.

        Returns:
            Whether the state had changed, or None if that is unknown.
        """


class ContainerRecord(Record):
    """The items of containers of the type `base`. It bypasses the methods of subclasses."""

    def __init__(self, base: Any, containers: list[Any]) -> None:
        self._base = base
        self._is_mapping = issubclass(base, dict)
        self._containers = containers
        self._copies = list(map(self._copy_container, containers))
        self._lengths = list(map(len, self._copies))
        # Equality takes a tenth of the time, but does not tell 1 from True.
        self._is_large = sum(self._lengths) > _MAX_IDENTITY_CHECKS
        self.is_slow = self._is_large or len(containers) > _MAX_IDENTITY_CHECKS

    def iterate_children(self) -> Iterable[Any]:
        return () if self._base in (bytearray, array) else self._iterate_items(self._copies)

    def restore_state(self) -> bool:
        if self._is_unchanged(self._containers, self._copies, self._lengths):
            return False
        for container, copy in zip(self._containers, self._copies, strict=True):
            if not self._is_unchanged([container], [copy], [len(copy)]):
                self._refill_container(container, copy)
        return True

    def _is_unchanged(self, containers: list[Any], copies: list[Any], lengths: list[int]) -> bool:
        if list(map(self._base.__len__, containers)) != lengths:
            return False
        if not self._is_large:
            return all(map(operator.is_, *map(self._iterate_items, (containers, copies))))
        with suppress(Exception):  # an item was replaced by one whose `==` gives no boolean
            return all(map(self._base.__eq__, containers, copies))
        return False

    def _iterate_items(self, containers: list[Any]) -> Iterator[Any]:
        getters = [self._base.__iter__, *([self._base.values] if self._is_mapping else [])]
        nonempty = list(filter(self._base.__len__, containers))
        return itertools.chain.from_iterable(itertools.chain(*(map(g, nonempty) for g in getters)))

    def _copy_container(self, container: Any) -> Any:
        if self._base is array:
            return array(container.typecode, container)
        return self._base(
            (self._base.items if self._is_mapping else self._base.__iter__)(container)
        )

    def _refill_container(self, container: Any, copy: Any) -> None:
        self._base.clear(container)
        if self._is_mapping:
            for key, value in copy.items():
                self._base.__setitem__(container, key, value)
        else:
            (set.update if self._base is set else self._base.extend)(container, copy)


class NamespaceRecord(Record):
    """The attributes of a class, or the globals of a module."""

    def __init__(self, target: dict[str, Any] | type) -> None:
        self._target = target
        self._current = target if isinstance(target, dict) else vars(target)
        self.values = self._current.copy()

    def restore_state(self) -> None:
        for name in self._current.keys() - self.values.keys():
            if not self._is_submodule(name):  # which a second import would not bind again
                set_binding(self._target, name, ABSENT)
        for name, value in self.values.items():
            if get_binding(self._target, name) is not value:
                set_binding(self._target, name, value)

    def _is_submodule(self, name: str) -> bool:
        return "__path__" in self.values and type(self._current[name]) is ModuleType


class SlotRecord(Record):
    """The attribute of `owner` that `descriptor` stores: a slot, or a variable of a closure."""

    def __init__(self, owner: Any, descriptor: Any) -> None:
        self._owner = owner
        self._descriptor = descriptor
        self.value = self._get_value()

    def restore_state(self) -> bool:
        if self._get_value() is self.value:
            return False
        if self.value is ABSENT:
            self._descriptor.__delete__(self._owner)
        else:
            self._descriptor.__set__(self._owner, self.value)
        return True

    def _get_value(self) -> Any:
        try:
            return self._descriptor.__get__(self._owner)
        except AttributeError, ValueError:
            return ABSENT


@dataclass
class CallbackRecord(Record):
    """State for which its object has methods of its own."""

    protect: Callable[[], object] = lambda: None
    restore: Callable[[], object] = lambda: None

    def protect_state(self) -> None:
        self.protect()

    def restore_state(self) -> None:
        self.restore()


class CacheRecord(Record):
    """Empties a `functools.cache` to which a trial has added, since one entry cannot be removed."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._miss_count = 0

    def protect_state(self) -> None:
        self._miss_count = self._function.cache_info().misses

    def restore_state(self) -> None:
        if self._function.cache_info().misses != self._miss_count:
            self._function.cache_clear()


class TokenizerRecord(Record):
    """A `tokenizers.Tokenizer`, whose state is in Rust."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._state = tokenizer.__getstate__()
        self._description = self._describe_pipeline()
        self._options = tokenizer.padding, tokenizer.truncation, tokenizer.encode_special_tokens

    def restore_state(self) -> None:
        tokenizer = self._tokenizer
        if self._describe_pipeline() != self._description:
            tokenizer.__setstate__(self._state)
        # Transformers sets these in each call, for which parsing the vocabulary is too slow.
        padding, truncation, tokenizer.encode_special_tokens = self._options
        tokenizer.enable_padding(**padding) if padding else tokenizer.no_padding()
        tokenizer.enable_truncation(**truncation) if truncation else tokenizer.no_truncation()

    def _describe_pipeline(self) -> object:
        tokenizer = self._tokenizer
        stages = "normalizer", "pre_tokenizer", "post_processor", "decoder"
        return (
            [str(getattr(tokenizer, name)) for name in stages],
            (type(tokenizer.model), getattr(tokenizer.model, "dropout", None)),
            tokenizer.get_vocab_size(with_added_tokens=False),
            repr(tokenizer.get_added_tokens_decoder()),
        )


class IteratorRecord(Record):
    """Detects that a generator or built-in iterator has advanced, which cannot be undone."""

    def __init__(self, iterator: Any, variable: str) -> None:
        self._iterator = iterator
        self._variable = variable
        self._position: object = None
        self._referents: list[Any] = []
        """Retained, so that no other object gets one of their ids."""

    def protect_state(self) -> None:
        self._position = self._get_position()
        self._referents = gc.get_referents(self._iterator)

    def restore_state(self) -> None:
        if self._get_position() != self._position:
            raise NbdistError(
                f"the trial advanced an iterator in {self._variable!r}, which was created outside "
                "the sweep and cannot be rewound. Create the iterator inside the trial."
            )

    def _get_position(self) -> object:
        iterator = self._iterator
        frame = getattr(iterator, "gi_frame", None)
        return (
            frame and frame.f_lasti,
            type(iterator) is itertools.count and repr(iterator),
            operator.length_hint(iterator),
            list(map(id, gc.get_referents(iterator))),
        )
