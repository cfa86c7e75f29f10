"""The members of `Run` that describe a trial: its position in a sweep, and its outcome."""

import pickle
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from nbdist.errors import NbdistError

from .media.run_media import RunMedia

RESULT_PATH = "artifacts/result.pickle"
"""Relative to the run's directory."""
RESULT_COLUMN = "run.result"
_MAX_NUMBER_PICKLE_BYTES = 200


class SweepPosition(NamedTuple):
    """The id of a sweep, and the number of one of its trials."""

    id: str
    number: int


@dataclass(eq=False, repr=False, kw_only=True)
class RunOutcome(RunMedia):
    """The part of `Run` that only a trial has."""

    sweep: SweepPosition | None = None
    traceback: str = ""
    result_size: int = 0
    """Of the file `RESULT_PATH` in bytes, or 0 if there is no result."""

    @property
    def result(self) -> Any:
        """What the trial's rank 0 returned, or None. Tensors are on the CPU.

        Each access unpickles a new copy from the store, so assign it to a variable. Unpickling can
        run any code, so read only the results of a store that you trust.

        Raises:
            NbdistError: Its file is missing or truncated.

        Example:
            model = sweep.best_run.result
        """
        if not self.result_size:
            return None
        path = self.files.find_file(RESULT_PATH)
        if not path or path.stat().st_size != self.result_size:
            raise NbdistError(
                f"the result's {self.result_size:,} bytes are not in {self.files.directory}. The "
                "disk was full, or the file was deleted or truncated. Run the trial again."
            )
        with open(path, "rb") as file:
            try:
                return pickle.load(file)
            except Exception as error:
                error.add_note(f"This is from unpickling run.result, in {path}.")
                raise


def read_numeric_result(run: RunOutcome) -> float | None:
    """Returns `run.result` if that is a number, without loading a large object."""
    if 0 < run.result_size <= _MAX_NUMBER_PICKLE_BYTES:
        with suppress(Exception):  # it may be an object that this process cannot unpickle
            if isinstance(result := run.result, Real):
                return float(result)
    return None
