"""A run's parameters: the dict that the user edits, and a snapshot that is saved and sent."""

import copy
import os
import threading
from collections.abc import Container
from contextlib import suppress
from typing import Any, NamedTuple, cast

from .notices import post_notice
from .params import ParamReader, Params, compute_fingerprint
from .redaction import collect_api_keys, redact_value

_UNUSED: Any = object()
_lock = threading.RLock()


def _reset_lock() -> None:
    """A fork, such as a DataLoader worker, may read `run.params` and inherit the lock held."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_reset_lock)


class ParamEdits(NamedTuple):
    """Changes by top-level key, so that those of different processes add up."""

    changed: Params
    removed: list[Any]

    def __bool__(self) -> bool:
        return bool(self.changed or self.removed)

    def omit_keys(self, keys: Container[Any]) -> ParamEdits:
        changed = {key: value for key, value in self.changed.items() if key not in keys}
        return ParamEdits(changed, [key for key in self.removed if key not in keys])

    def apply_to(self, params: Params) -> Params:
        """Changes `params` in place, and returns it."""
        for key in self.removed:
            params.pop(key, None)
        params.update(self.changed)
        return params


def compute_edits(old: Params, new: Params) -> ParamEdits:
    """The edits that turn the normalized parameters `old` into `new`."""
    if old is new:
        return ParamEdits({}, [])
    changed = {
        key: value
        for key, value in new.items()
        if key not in old
        or (value is not old[key] and compute_fingerprint(value) != compute_fingerprint(old[key]))
    }
    return ParamEdits(changed, [key for key in old if key not in new])


def _redact_changes(old: Any, old_redacted: Any, new: Any, path: tuple[Any, ...]) -> Any:
    """Redacts `new`, the value under the keys `path`. Redaction is slow, so it reuses `old`'s."""
    if type(old) is type(new) is dict:
        if not (edits := compute_edits(old, new)):
            return old_redacted
        changed = {
            key: _redact_changes(old[key], old_redacted[key], value, (*path, key))
            for key, value in edits.changed.items()
            if key in old and key in old_redacted
        }
        added = {key: value for key, value in edits.changed.items() if key not in changed}
        removed = list(redact_value(dict.fromkeys(edits.removed)))
        return ParamEdits(changed | _redact_at(path, added), removed).apply_to(old_redacted.copy())
    is_list = type(old) is type(new) is list
    if is_list and old and compute_fingerprint(old) == compute_fingerprint(new[: len(old)]):
        # The last old item may be an option, such as "--token", that names the first new one.
        return old_redacted + _redact_at(path, new[len(old) - 1 :])[1:]
    return _redact_at(path, new)


def _redact_at(path: tuple[Any, ...], value: Any) -> Any:
    """The keys in `path` may mark `value` as a secret."""
    if not path:
        return redact_value(value)
    [redacted] = _redact_at(path[:-1], {path[-1]: value}).values()
    return redacted


class RunParams:
    """Keeps a normalized, redacted snapshot equal to the user's dict. Any thread may call it.

    That dict is created on first use. Until then nothing can change, so nothing is compared.
    """

    def __init__(self, snapshot: Params) -> None:
        self.error = ""
        """Why some of the user's edits are not in the snapshot."""
        self._snapshot = self._unredacted = snapshot
        self._editable: Any = _UNUSED
        self._reader: ParamReader | None = None
        self._api_keys: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return RunParams, (self.read_snapshot(),)

    def get_editable(self) -> Any:
        with _lock:
            if self._editable is _UNUSED:
                self._editable, self._unredacted = copy.deepcopy(self._snapshot), self._snapshot
            return self._editable

    def set_editable(self, params: Any) -> None:
        with _lock:
            if self._editable is _UNUSED:
                self._unredacted = self._snapshot
            self._editable, self._reader = params, None

    def read_snapshot(self) -> Params:
        """Returns the same object until the parameters change. The caller must not modify it."""
        with _lock:
            if self._editable is not _UNUSED and self._is_stale():
                self._read_edits()
            if self._snapshot:
                self._redact_new_api_keys()
            return self._snapshot

    def apply_edits(self, edits: ParamEdits) -> None:
        """Merges another process's `edits`, and keeps this one's changes of other keys."""
        with _lock:
            if not edits:
                return
            if type(self._editable) is dict:
                copy.deepcopy(edits).apply_to(self._editable)
            else:
                self.read_snapshot()
                self._editable, self._reader, self._api_keys = _UNUSED, None, set()
                self._snapshot = edits.apply_to(self._snapshot.copy())

    def _is_stale(self) -> bool:
        with suppress(Exception):  # `_read_edits` reports it
            return self._reader is None or self._reader.has_changed()
        return True

    def _read_edits(self) -> None:
        """A refused value keeps its previous one, so that all else is still saved."""
        reader, previous = ParamReader(), self._unredacted
        try:
            params = reader.read_params(self._editable)
        except Exception as error:
            self._set_error(f"run.params must be a mapping: {error}")
            return
        params |= {key: previous[key] for key in reader.errors if key in previous}
        snapshot = _redact_changes(previous, self._snapshot, params, ())  # may be interrupted
        self._reader, self._unredacted, self._snapshot = reader, params, snapshot
        self._set_error(" ".join(map(str, reader.errors.values())))

    def _redact_new_api_keys(self) -> None:
        """A text may become known as a secret after the parameters were redacted."""
        if new_keys := collect_api_keys() - self._api_keys:
            self._api_keys |= new_keys
            data = compute_fingerprint(self._snapshot)
            if any(key.encode(errors="surrogatepass") in data for key in new_keys):
                self._snapshot = redact_value(self._snapshot)

    def _set_error(self, error: str) -> None:
        if error and error != self.error:
            post_notice(f"nbdist: {error} The rest of the run is saved.")
        self.error = error


class ParamsField:
    """The descriptor of `Run.params`, which the run keeps in its attribute `param_state`."""

    def __get__(self, run: Any, owner: type | None = None) -> Params:
        return cast(Params, self if run is None else run.param_state.get_editable())

    def __set__(self, run: Any, params: Params) -> None:
        state = vars(run).setdefault("param_state", RunParams({}))
        if not isinstance(params, ParamsField):  # which is the dataclass's default
            state.set_editable(params)
