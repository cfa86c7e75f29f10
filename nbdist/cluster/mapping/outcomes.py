"""The results and failures of a map's items, and the text that reports them."""

import reprlib
import threading
from collections.abc import Mapping
from typing import Any

from nbdist.errors import Failure, MapError
from nbdist.protocol.maps import SCALAR_TYPES, Outcome
from nbdist.serialization import pickling
from nbdist.supervisor.error_limiter import truncate_middle, truncate_traceback
from nbdist.supervisor.failures import format_first_line
from nbdist.system.colors import RED, RESET, remove_colors

MAX_SHOWN_FAILURES = 3
_MAX_LISTED_INDICES = 20
_MAX_REPR_CHARACTERS = 100
_MAX_TRACEBACK_CHARACTERS = 50_000


class OutcomeTable:
    """Any thread may record outcomes."""

    def __init__(self) -> None:
        self.results: dict[int, Any] = {}
        self.failures: dict[int, Failure] = {}
        self.arguments: dict[int, tuple[Any, ...]] = {}
        """Of the items that have been read and have no outcome."""
        self._labels: dict[int, str] = {}
        """Of the first failures, whose tracebacks are shown."""
        self._lock = threading.Lock()

    @property
    def outcome_count(self) -> int:
        return len(self.results) + len(self.failures)

    def record_outcomes(self, outcomes: Mapping[int, Outcome]) -> None:
        for index, outcome in outcomes.items():
            if type(outcome) in SCALAR_TYPES:
                self.results[index] = outcome
            elif isinstance(outcome, bytes):
                try:
                    self.results[index] = pickling.loads(outcome, [], None)
                except Exception as error:
                    self.record_error(index, "the result cannot be unpickled", error)
            elif isinstance(outcome, Failure):
                self.record_failure(index, outcome)
            self.arguments.pop(index, None)

    def record_error(self, index: int, context: str, error: Exception) -> None:
        """Records an exception of this process."""
        name, message = type(error).__name__, f"{context}: {error}"
        self.record_failure(index, Failure(name, message, f"{name}: {message}"))

    def record_failure(self, index: int, failure: Failure) -> None:
        with self._lock:
            self.failures[index] = failure
            arguments = self.arguments.pop(index, ())
            if len(self._labels) < MAX_SHOWN_FAILURES:
                text = " ".join(", ".join(map(reprlib.repr, arguments)).split())
                text = truncate_middle(text, _MAX_REPR_CHARACTERS)
                self._labels[index] = f"item {index} ({text})" if text else f"item {index}"

    def sort_results(self) -> dict[int, Any]:
        return {index: self.results[index] for index in sorted(self.results)}

    def describe_results(self) -> str:
        return (
            f"The exception's `results` has the {len(self.results):,} finished results, by index. "
            "In a notebook: `import sys; sys.last_exc.results`."
        )

    def create_error(self, abort_reason: str) -> MapError:
        """`abort_reason` is a sentence on why items were left, or ""."""
        sections = [
            f"{RED}In {label}:{RESET}\n"
            f"{truncate_traceback(self.failures[index].traceback, _MAX_TRACEBACK_CHARACTERS)}\n"
            for index, label in sorted(self._labels.items())
        ]
        headline = "\n".join(filter(None, [self._summarize_failures(), abort_reason]))
        advice = self.describe_results()
        message = remove_colors("\n".join([headline, "", *sections, advice]))
        rendered = "\n".join([*sections, f"{RED}MapError{RESET}: {headline}", advice])
        error = MapError(message, self.failures, rendered)
        error.results = self.sort_results()
        return error

    def _summarize_failures(self) -> str:
        if not self.failures:
            return ""
        index, label = min(self._labels.items())
        summary = f"{label} failed: {format_first_line(self.failures[index])}"
        if len(self.failures) == 1:
            return summary
        indices = [str(index) for index in sorted(self.failures)[:_MAX_LISTED_INDICES]]
        indices += ["…"] * (len(self.failures) > len(indices))
        return f"{summary}\nIn all, {len(self.failures):,} items failed: {', '.join(indices)}."
