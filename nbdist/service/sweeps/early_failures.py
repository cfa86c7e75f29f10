"""Detects a sweep whose code is at fault, rather than some of its settings."""

import re
from collections.abc import Sequence

from nbdist.errors import CellError
from nbdist.supervisor.failures import select_root_causes

_SETTING_COUNT = 3
_NUMBER_PATTERN = re.compile(r"0x[\da-f]+|-?\d[\d.]*(e[-+]?\d+)?")


class EarlyFailureDetector:
    """Compares the first trials by number, since those that fail end before those that succeed.

    Args:
        numbers: The trials to run, in order.
        repeat_count: The number of trials of each setting.
    """

    def __init__(self, numbers: Sequence[int], repeat_count: int) -> None:
        self._first_numbers = set(numbers[: _SETTING_COUNT * repeat_count])
        self._errors: dict[int, CellError] = {}

    def record_success(self) -> None:
        self._first_numbers.clear()

    def record_failure(self, number: int, error: CellError) -> None:
        """Raises the first trial's error once all the first trials have failed alike."""
        if number not in self._first_numbers:
            return
        self._errors[number] = error
        is_complete = len(self._errors) == len(self._first_numbers)
        if is_complete and len(set(map(_compute_signature, self._errors.values()))) == 1:
            first_error, count = self._errors[min(self._errors)], len(self._errors)
            subject = f"its first {count} trials all" if count > 1 else "its only trial"
            first_error.add_hint(f"The sweep has ended, since {subject} failed in this way.")
            raise first_error from None


def _compute_signature(error: CellError) -> frozenset[tuple[str, str]]:
    """Omits numbers, which may be ranks, addresses or the values of parameters."""
    return frozenset(
        (failure.name, _NUMBER_PATTERN.sub("", failure.message.partition("\n")[0]))
        for failure in select_root_causes(error.failures).values()
    )
