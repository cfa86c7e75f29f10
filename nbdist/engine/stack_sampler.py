"""A program that samples its parent, a rank, with `profiling.sampling`.

It is a process because a thread could sample only when the rank releases the GIL, and so would
attribute Python code's time to the next call that does. It is run by path and imports no nbdist
module, so that it starts quickly.

It attaches after a first byte on stdin, and writes a line with an error or nothing. After a second
byte, it writes the JSON of `CallTree.export_paths` and exits.
"""

import json
import os
import random
import re
import select
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from itertools import dropwhile
from profiling.sampling.sample import SampleProfiler  # type: ignore[import-not-found]
from typing import Any, NamedTuple

MAX_DEPTH = 40
MAX_PATH_COUNT = 20_000
_MAX_EXPORTED_PATH_COUNT = 400
_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 0.001, 0.01
_INTERVAL_FRACTION = 0.002  # of the elapsed time
_READ_ATTEMPT_COUNT = 3  # the rank is not paused, so its stack may change during a read

_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(__file__))
_AGENT_FILE = f"{_PACKAGE_DIRECTORY}/engine/agent.py"
_TASKS_FILE = f"{_PACKAGE_DIRECTORY}/engine/tasks.py"
_COLLECTIVE_FILES = re.compile(
    r"/nbdist/(collectives/|torch/backend/|horovod/matching)|/torch/distributed/distributed_c10d"
)
_HIDDEN_FILES = re.compile(r"-packages/(IPython|ipykernel)/|^<frozen importlib")
_ENGINE_PACKAGES = ("nbdist", "stdlib", "ipyparallel", "jupyter_client", "traitlets", "tornado")
_TRACEBACK_FILES = ("/IPython/core/ultratb.py", "/IPython/core/tbtools.py")


class StackFrame(NamedTuple):
    """`line` is 0 unless `kind` is "user", so that the lines of a library's function merge."""

    kind: str
    file: str
    line: int
    function: str


type CallPath = tuple[StackFrame, ...]
"""Outermost first."""

_AWAITING = StackFrame("library", "", 0, "(await)")
_UNREADABLE = StackFrame("library", "", 0, "(stack too deep or unreadable)")
_OMITTED = StackFrame("library", "", 0, "(frames omitted)")


class CallTree:
    """The seconds spent in each call path, including its callees, in bounded memory."""

    def __init__(self) -> None:
        self._seconds_by_path = defaultdict[CallPath, float](float)
        self._seconds_by_kind = defaultdict[str, float](float)

    def add_sample(self, path: CallPath, seconds: float) -> None:
        self._seconds_by_kind[path[-1].kind if path else "library"] += seconds
        for depth in range(len(path)):
            self._seconds_by_path[path[: depth + 1]] += seconds
        if len(self._seconds_by_path) > MAX_PATH_COUNT:
            self._seconds_by_path = defaultdict(float, self._select_longest(MAX_PATH_COUNT // 2))

    def export_paths(self) -> tuple[dict[str, float], list[tuple[CallPath, float]]]:
        """Returns the seconds by innermost frame's kind, and the paths that took longest."""
        return self._seconds_by_kind, self._select_longest(_MAX_EXPORTED_PATH_COUNT)

    def _select_longest(self, count: int) -> list[tuple[CallPath, float]]:
        """A caller precedes its callees: it took at least as long, and was inserted first."""
        return sorted(self._seconds_by_path.items(), key=lambda item: -item[1])[:count]


@cache
def _get_package(file: str) -> str:
    """Returns "" for the user's code."""
    if file.startswith(f"{_PACKAGE_DIRECTORY}/"):
        return "nbdist"
    if match := re.search(r"/(?:site|dist)-packages/([^/]+)", file):
        return match[1]
    is_standard = file.startswith((os.path.dirname(os.__file__), "<frozen", "~"))
    return "stdlib" if is_standard else ""


@cache
def _classify_file(file: str) -> str:
    """Returns the kind of the file's frames, or "" if they are never shown."""
    if _HIDDEN_FILES.search(file):
        return ""
    if not _get_package(file):
        return "user"
    return "collective" if _COLLECTIVE_FILES.search(file) else "library"


def _is_engine_frame(frame: Any) -> bool:
    kind = _classify_file(frame.filename)
    return not kind or (kind == "library" and _get_package(frame.filename) in _ENGINE_PACKAGES)


def _convert_frames(frames: Iterable[Any]) -> CallPath:
    """Merges direct recursion, and omits the internals of collectives and of nbdist."""
    path: list[StackFrame] = []
    for frame in frames:
        file, function = frame.filename, frame.funcname.rpartition("<locals>.")[2]
        kind = _classify_file(file)
        if path and kind != "user":
            is_internal = _get_package(file) == _get_package(path[-1].file) == "nbdist"
            if path[-1].kind == "collective" or (is_internal and kind == "library"):
                continue
        if path and (path[-1].file, path[-1].function) == (file, function):
            path.pop()
        if kind:
            line = frame.location.lineno if kind == "user" and frame.location else 0
            path.append(StackFrame(kind, file, line, function))
    if len(path) > MAX_DEPTH:
        path[MAX_DEPTH // 2 : 1 - MAX_DEPTH // 2] = [_OMITTED]
    return tuple(path)


def _select_job_path(frames: Sequence[Any]) -> CallPath | None:
    """Takes the main thread's frames, innermost first. Returns None outside the job's task."""
    files = {frame.filename for frame in frames}
    is_failing = any(file.endswith(_TRACEBACK_FILES) for file in files)
    if is_failing or (_AGENT_FILE in files and _TASKS_FILE not in files):
        return None
    # The engine's event loop runs the job, and also the tasks of a cell that awaits.
    callback_frames = dropwhile(lambda frame: frame.funcname != "Handle._run", reversed(frames))
    path = _convert_frames(dropwhile(_is_engine_frame, callback_frames))
    return path if path or _TASKS_FILE in files else (_AWAITING,)


def _read_path(profiler: Any) -> CallPath | None:
    for _ in range(_READ_ATTEMPT_COUNT):
        with suppress(RuntimeError, ValueError, LookupError, MemoryError, OSError):
            frames = profiler.dump_stack()[-1].threads[0].frame_info
            if frames[-1].funcname == "<module>":  # the read is complete
                return _select_job_path(frames)
    return (_UNREADABLE,)


def _sample_parent() -> None:
    rank_pid, tree = os.getppid(), CallTree()
    os.read(0, 1)
    try:
        profiler = SampleProfiler(rank_pid, 0, all_threads=False)
    except (OSError, SystemExit) as error:
        print(*str(error).split())
        return
    print(flush=True)
    start_time = last_time = time.monotonic()
    # The rank's forks inherit its end of stdin, so its death may cause no end of file.
    while os.getppid() == rank_pid:
        interval = (last_time - start_time) * _INTERVAL_FRACTION
        interval = min(max(interval, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS)
        # A constant interval could alias with the period of a loop.
        if select.select([0], [], [], interval * random.uniform(0.5, 1.5))[0]:
            json.dump(tree.export_paths(), sys.stdout)
            return
        path, now = _read_path(profiler), time.monotonic()
        if path is not None:
            tree.add_sample(path, now - last_time)
        last_time = now


if __name__ == "__main__":
    _sample_parent()
