"""A snapshot of all objects that a sweep's code can reach, which is restored after each trial.

Restoring in place keeps every reference valid, and works for objects that cannot be copied.
"""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from nbdist.system.interrupts import InterruptGuard

from .arrays import ArrayProtector
from .generators import GeneratorSet
from .object_search import ObjectSearch


class Snapshot:
    """The state of what `roots` reach, which are objects or compiled cells by name."""

    def __init__(self, shell: Any, roots: Iterable[tuple[str, Any]]) -> None:
        self.cleanups = ExitStack()
        self._arrays = ArrayProtector(self.cleanups)
        self.generators = GeneratorSet()
        self._records = ObjectSearch(shell, self._arrays, self.generators).create_records(roots)
        self.deferrable_records = [record for record in self._records if record.is_slow]
        """A type of record is removed once `defer_checks` has found a change in one."""

    @contextmanager
    def defer_checks(self) -> Iterator[None]:
        """Restores `deferrable_records` only on exit, and not after each trial in the block."""
        records, deferred = self._records, self.deferrable_records
        deferred_ids = set(map(id, deferred))
        try:
            self._records = [record for record in records if id(record) not in deferred_ids]
            for record in deferred:
                record.protect_state()
            yield
        finally:
            with InterruptGuard():
                self._records = records
                changed_types = {type(r) for r in deferred if r.restore_state() is not False}
                self.deferrable_records = [r for r in deferred if type(r) not in changed_types]

    @contextmanager
    def enter_trial(self) -> Iterator[None]:
        """Raises `NbdistError` on exit if the trial made a change that cannot be undone."""
        variables = ", ".join(map(repr, self._arrays.read_only_variables))
        try:
            if variables:
                warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            for record in self._records:
                record.protect_state()
            yield
        except (ValueError, TypeError) as error:
            if variables and "read-only" in str(error):
                error.add_note(
                    f"Trials share the large arrays in {variables}, which are therefore read-only. "
                    "Modify a copy: `x = x - 1` or `x = x.copy()`, and not `x -= 1`."
                )
            raise
        finally:
            self._restore_records()

    def _restore_records(self) -> None:
        errors = []
        with InterruptGuard():
            for record in self._records:
                try:
                    record.restore_state()
                except Exception as error:  # the other records must still be restored
                    errors.append(error)
        if errors:
            raise errors[0]
